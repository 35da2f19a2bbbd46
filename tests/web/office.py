"""One served agent, with a customer and two managers who each have a browser of their own."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import date
from typing import Literal

from playwright.async_api import expect
from pydantic import BaseModel, Field

from tests.support.waiting import until
from tests.web.hosting import by_bearer, hosted
from treadle import Agent, ModelAdapter, Principal, ToolCall, ToolError, Workflow, tool
from treadle.sessions import delete_session, export_session, import_session
from treadle.types.data import new_id
from treadle.web import create_app

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 780}


class Obedient(ModelAdapter):
    """Makes the calls that it was given for a message, and then says that it has."""

    name = "obedient"

    def __init__(self):
        self.orders = {}

    async def stream(self, request):
        last = request.messages[-1]
        calls = self.orders.get(last.text, ()) if last.role == "user" else ()
        for number, (name, arguments) in enumerate(calls):
            yield ToolCall(str(number), name, arguments)
        if not calls:
            yield "That is all."


class Parcel(BaseModel):
    kilos: float = Field(gt=0)


class Shipping(BaseModel):
    carrier: Literal["Post", "Courier"]
    leaves_on: date
    insured: bool = False
    note: str | None = Field(None, description="The driver reads this.")
    parcels: list[Parcel] = Field(min_length=1)


def refund(ticket, cents=4900):
    return "refund", {"ticket": ticket, "cents": cents, "iban": "DE44-5001"}


class Office:
    def __init__(self, browser, size, stack):
        self.size, self.model, self.ran, self.problems = size, Obedient(), [], []
        self._browser, self._stack = browser, stack
        self.agent = self.staffed()

    def staffed(self, hang=False, **options):
        @tool(
            approval=True,
            redact=["iban"],
            summary=lambda ticket, cents: f"Refund ${cents / 100:.2f} on ticket {ticket}",
        )
        async def refund(ticket: int, cents: int, iban: str) -> str:
            """Send money back."""
            if cents > 10_000:
                raise ToolError("Only 4900 cents are left to refund.")
            self.ran.append((ticket, cents))
            await asyncio.sleep(3600 * hang)
            return "Refunded."

        @tool(approval=True)
        def transfer(token: str, amount: float, memo: str = "") -> str:
            """Send a currency."""
            self.ran.append((token, amount))
            return "Sent."

        async def ship(flow, order: str) -> None:
            """Ship an order."""
            self.ran.append(await flow.ask(f"How shall {order} be shipped?", Shipping))

        tools = [
            refund,
            transfer,
            Agent(self.model, name="billing", tools=[refund]),
            Workflow(ship),
        ]
        return Agent(self.model, name="Support desk", tools=tools, store="memory", **options)

    async def tab(self, url):
        """A new person's browser. A script error or a breach of the page's policy is noted."""
        context = await self._browser.new_context(viewport=self.size, has_touch=self.size is PHONE)
        self._stack.push_async_callback(context.close)
        context.on("weberror", lambda error: self.problems.append(error.error))
        context.on("console", self._on_console)
        page = await context.new_page()
        await page.goto(url)
        return page

    def _on_console(self, message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.problems.append(message.text)

    async def ask(self, *calls, who="alice", agent=None, **options):
        """Start a chat in which the model makes these calls."""
        self.model.orders[text := f"Please help with case {len(self.model.orders)}"] = calls
        session = (agent or self.agent).session(new_id(), principal=Principal(who, ["tools:*"]))
        await session.run(text, **options)
        return session.id

    async def left_by(self, other):
        """Take over another process's log as it stands, which is all that a crash leaves."""
        [info] = await other.sessions()
        store = self.agent.session(info.id).store
        return await import_session(store, await export_session(other.session("s").store, info.id))

    async def crash_in(self, *calls, who="alice", **options):
        async with self.staffed(hang=True, approver=lambda request: True) as other:
            running = asyncio.create_task(self.ask(*calls, who=who, agent=other, **options))
            await until(lambda: self.ran)
            session = await self.left_by(other)
            running.cancel()
            await asyncio.wait([running])
        return session

    async def tidy(self):
        for info in await self.agent.sessions():
            await delete_session(self.agent.session(info.id).store, info.id)
        self.ran.clear()


async def go(page, address):
    """Move within the page, which costs far less than loading it."""
    script = (
        "to => { history.pushState(null, '', to); dispatchEvent(new PopStateEvent('popstate')) }"
    )
    await page.evaluate(script, f"/{address}")


async def look(*pages):
    """A window that is looked at asks at once, and does not wait for its next tick."""
    for page in pages:
        await page.evaluate("dispatchEvent(new Event('focus'))")


async def choose(form, values):
    for label, value in values.items():
        box = form.get_by_label(label)
        is_list = await box.evaluate("it => it.tagName") == "SELECT"
        await (box.select_option(value) if is_list else box.fill(value))


@asynccontextmanager
async def office_in(browser, size):
    expect.set_options(timeout=30_000)
    async with AsyncExitStack() as stack:
        office = Office(browser, size, stack)
        await stack.enter_async_context(office.agent)
        app = create_app(
            office.agent,
            authenticate=by_bearer,
            can_approve=lambda user, request: user.id in ("maria", "omar"),
        )
        office.url = await stack.enter_async_context(hosted(app))
        for name in ("alice", "maria", "omar"):
            setattr(office, name, page := await office.tab(f"{office.url}/#token={name}"))
            await expect(page.locator("#user")).to_have_text(name)
        yield office
