"""Draws the page with a scripted conversation: `python -m tests.web.screenshots FOLDER`."""

import asyncio
import sys
from pathlib import Path

from tests.web.browsing import chromium, say
from tests.web.hosting import Puppet, User, by_bearer, hosted
from treadle import Agent, Model, Pricing, ReasoningDelta, ToolCall, Usage, tool
from treadle.plugins import Todos
from treadle.web import create_app

EARLIER = ["Why was invoice 2291 declined?", "Draft a reply about late shipping", "Refunds in May"]
PLAN = ["Find the order", "Check its payments", "Refund the duplicate charge", "Email the customer"]
FINDING = """Order **1042** was charged twice, four seconds apart:

| Payment | Time | Status | Amount |
| --- | --- | --- | ---: |
| `pay_8f2c` | 14:02:11 | Captured | $49.00 |
| `pay_8f31` | 14:02:15 | Captured | $49.00 |

The checkout retried without an idempotency key. This would prevent it:

```python
payments.charge(order.total, idempotency_key=f"order-{order.id}")
```
"""


@tool(read_only=True)
async def find_order(order_id: str) -> dict:
    """Look an order up."""
    await asyncio.sleep(0.12)
    return {"id": order_id, "customer": "c_204", "total_cents": 4900}


@tool(read_only=True)
async def list_payments(order_id: str) -> list:
    """List an order's payments."""
    await asyncio.sleep(0.34)
    return ["pay_8f2c", "pay_8f31"]


@tool(approval=True)
def refund(payment: str, cents: int) -> str:
    """Send money back."""
    return "Refunded."


def plan(done):
    statuses = ["completed"] * done + ["in_progress"] + ["pending"] * 3
    todos = [{"text": text, "status": status} for text, status in zip(PLAN, statuses, strict=False)]
    return ToolCall("plan", "write_todos", {"todos": todos})


async def play(model):
    order = {"order_id": "1042"}
    thought = ReasoningDelta("I should confirm both charges before I refund either.")
    for pause, *pieces in [
        (0.6, thought, ToolCall("a", "find_order", order), Usage(1180, 64)),
        (0.4, ToolCall("b", "list_payments", order), plan(2), Usage(1320, 92, 1152)),
        (0.9, FINDING, ToolCall("c", "refund", {"payment": "pay_8f31", "cents": 4900})),
    ]:
        await asyncio.sleep(pause)
        model.reply(*pieces, *([Usage(1510, 188, 1280)] if FINDING in pieces else []))


async def main(folder):
    puppet = Puppet()
    puppet.name = "scripted-model"
    model = Model(puppet, pricing=Pricing(3, 15, 0.3))
    tools = [find_order, list_payments, refund]
    agent = Agent(model, name="Support desk", tools=tools, plugins=[Todos()], store="memory")
    app = create_app(
        agent,
        authenticate=by_bearer,
        can_approve=lambda *_: True,
        can_inspect=lambda _: True,
        show=lambda message: None if getattr(message, "name", "") == "write_todos" else message,
        suggestions=["Find an order", "Refund a duplicate charge", "Summarise today's tickets"],
    )
    async with agent, hosted(app) as url, User(url, "owner") as user, chromium() as browser:
        for title in EARLIER:
            puppet.reply("Done.")
            await user.settled(session := await user.start(title))
        await user.post(f"/sessions/{session}", json={"title": title, "pinned": True})
        size = {"width": 1440, "height": 860}
        page = await browser.new_page(viewport=size, device_scale_factor=1.5)
        page.on("console", lambda message: print(message.text))
        page.on("pageerror", print)

        async def shoot(name):
            await page.mouse.move(700, 5)
            await page.wait_for_timeout(400)
            await page.screenshot(path=folder / f"{name}.png")

        await page.goto(f"{url}/#token=owner")
        await shoot("empty")
        await say(page, "A customer says that order 1042 was charged twice. Can you sort it out?")
        await play(puppet)
        await page.get_by_role("button", name="Approve").wait_for()
        await page.get_by_role("button", name="Inspector", exact=True).click()
        await shoot("chat")
        await page.emulate_media(color_scheme="dark")
        for part in (".step summary", ".call summary", "#todos summary", ".reasoning summary"):
            await page.locator(part).first.click()
        await shoot("dark")
        await page.emulate_media(color_scheme="light")
        await page.set_viewport_size({"width": 390, "height": 800})
        await page.reload()
        await shoot("phone")
        await page.get_by_role("button", name="Chats").click()
        await shoot("phone-drawer")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
