"""Workflows, inner calls and scheduled messages, as the page and other clients get them."""

import asyncio
from contextlib import AsyncExitStack
from datetime import timedelta
from types import SimpleNamespace

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.waiting import until
from tests.web.browsing import say
from tests.web.hosting import User, by_bearer, hosted
from tests.web.test_clients import client, each_protocol
from treadle import Agent, Context, Principal, ScriptedModel, ToolCall, Turn, Workflow, tool
from treadle.web import create_app

ALICE = Principal("alice", ["tools:*"])


@pytest.fixture
async def deploy(tmp_path):
    async def start(function, can_approve=lambda user, request: True):
        flow = Workflow(function, name="flow", store=tmp_path / "runs.db")
        stack.push_async_callback(flow.aclose, 0)
        app = create_app(flow, authenticate=by_bearer, can_approve=can_approve)
        url = await stack.enter_async_context(hosted(app))
        return SimpleNamespace(flow=flow, url=url, alice=await stack.enter_async_context(User(url)))

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
def relay(tools):
    async def relay(context: Context) -> str:
        arguments = {"cents": 5, "note": "hunter2"}
        return (await Turn.of(context).call(tools[1], arguments, key="r", within=context)).text

    return tool(relay, idempotent=True)


@pytest.mark.parametrize("start", ["lifespan", "mounted"])
async def test_an_app_wakes_what_is_due(start):
    async with Agent(ScriptedModel("Awake."), store="memory") as agent, AsyncExitStack() as stack:
        session, app = agent.session("s"), create_app(agent, anonymous=True)
        await session.send("Hi.", at=timedelta(0))
        if start == "lifespan":
            inbox = asyncio.Queue()
            inbox.put_nowait({"type": "lifespan.startup"})
            running = asyncio.create_task(app({"type": "lifespan"}, inbox.get, asyncio.Queue().put))
            stack.push_async_callback(asyncio.wait, [running])
            stack.callback(inbox.put_nowait, {"type": "lifespan.shutdown"})
        else:
            url = await stack.enter_async_context(hosted(Starlette(routes=[Mount("/chat", app)])))
            async with User(url) as user:
                await user.get(f"{url}/chat/healthz")

        async def answered():
            return (await session.result()).text == "Awake."

        await until(answered)


@pytest.mark.needs("chromium")
async def test_the_page_takes_a_run_through_its_waits(deploy, page, tools, refunds):
    async def refund(flow, who: str) -> str:
        cents = await flow.ask(f"How much for <b>{who}</b>?", int)
        await flow.call(tools[1], cents=cents, note="hunter2")
        await flow.receive("settled", timeout=3600)
        await flow.sleep(0.2)
        return "All **done**."

    site = await deploy(refund)
    await page.goto(f"{site.url}/#token=alice")
    await say(page, "Ann")
    await expect(page.locator(".request")).to_contain_text("How much for <b>Ann</b>?")
    await page.get_by_label("Your answer", exact=True).fill("5")
    await page.get_by_role("button", name="Answer").click()
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator("#waits")).to_contain_text("Waiting for the signal settled until")
    (info,) = await site.flow.sessions()
    await site.flow.session(info.id).signal("settled")
    await expect(page.locator(".assistant strong")).to_have_text("done")
    await expect(page.locator(".call .name")).to_have_text(["ask", "refund", "receive", "sleep"])
    await expect(page.locator("#waits")).to_be_empty()
    assert refunds == [5] and "hunter2" not in await page.content()


@pytest.mark.needs("chromium")
async def test_a_skipped_signal_shows_in_the_result_the_stream_and_the_page(deploy, page):
    async def count(flow) -> int:
        await flow.receive("go")
        return await flow.receive("seats", int)

    site, said = await deploy(count), "was skipped. The value should be an integer"
    message = {"id": "m", "role": "user", "content": "Start"}
    body = {"threadId": "t", "runId": "r", "messages": [message]}
    id = (await site.alice.post("/ag-ui", json=body)).headers["x-treadle-session"]
    await site.flow.session(id).signal("seats", "many")
    assert said in (await site.flow.session(id).signal("go")).waiting_for[0].reason
    assert said in (await site.alice.post("/ag-ui", json=body)).text
    await page.goto(f"{site.url}/#token=alice")
    await page.get_by_role("link", name="Start").click()
    await expect(page.locator("#waits")).to_contain_text(said)


@pytest.mark.needs("chromium")
async def test_only_an_approver_keeps_a_changed_step(deploy, page):
    sent = []

    def mail(text: str) -> str:
        sent.append(text)
        return f"Sent {text}."

    def version(text):
        async def greet(flow) -> str:
            receipt = await flow.call(mail, text=text)
            await flow.receive("go")
            return receipt

        return greet

    old = await deploy(version("hello"))
    await old.flow.run(session="s", principal=ALICE)
    await old.flow.aclose()
    strict = await deploy(version("hi"), can_approve=None)
    (request,) = (await strict.flow.session("s").signal("go")).pending
    keep = {"approved": False, "keep": True}
    refused = await strict.alice.post(f"/sessions/s/approvals/{request.id}", json=keep)
    assert refused.status_code == 403
    await page.goto(f"{(await deploy(version('hi'))).url}/#token=alice")
    await page.get_by_role("link", name="Start").click()
    await page.locator("#requests").get_by_role("button", name="Keep the logged result").click()
    await expect(page.locator(".assistant .markdown")).to_have_text("Sent hello.")
    assert sent == ["hello"]


@pytest.mark.needs("chromium")
async def test_the_page_shows_inner_calls_and_scheduled_messages(serve, page, model, relay):
    site = await serve({"tools": [relay]})
    await page.goto(f"{site.url}/#token=alice")
    model.reply(ToolCall("1", "relay", {}))
    model.reply("Relayed.")
    await say(page, "Go")
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator(".call.inner[data-status=ok] .name")).to_have_text("refund")
    session = site.agent.session((await site.agent.sessions())[0].id, principal=ALICE)
    await session.send("Next week's.", at=timedelta(days=7))
    await session.send("Today's.", at=timedelta(0))
    model.reply("Noted.")
    await expect(page.locator("#messages .scheduled")).to_contain_text("Scheduled for")
    await expect(page.locator("#scheduled .scheduled")).to_contain_text("Next week's.")
    await expect(page.locator(".user .bubble")).to_have_text(["Go"])
    assert "hunter2" not in await page.content()


@pytest.mark.needs("npm")
@each_protocol
async def test_a_real_client_approves_a_step_and_hears_of_a_wait(deploy, tools, refunds, protocol):
    async def refund(flow, text: str) -> None:
        await flow.call(tools[0], a=1, b=2)
        await flow.call(tools[1], cents=5)
        await flow.sleep(3600)

    seen = await client(await deploy(refund), protocol)
    assert (seen["results"], seen["said"]) == (["3", "Refunded."], ["Waiting for its timer."])
    assert refunds == [5]


@pytest.mark.needs("npm")
@each_protocol
async def test_a_real_client_approves_an_inner_call(serve, model, relay, refunds, protocol):
    model.reply(ToolCall("1", "relay", {}))
    model.reply("Done.")
    seen = await client(await serve({"tools": [relay]}), protocol)
    assert (seen["results"], seen["said"], refunds) == (["Refunded."] * 2, ["Done."], [5])


async def test_a_question_is_answered_as_a_clients_tool_is(deploy):
    async def double(flow, text: str) -> str:
        return f"It is {2 * await flow.ask(text, int)}."

    site = await deploy(double)

    async def post(**message):
        body = {"threadId": "t", "runId": "r", "messages": [{"id": "m", **message}]}
        return (await site.alice.post("/ag-ui", json=body)).text

    assert "How many?" in await post(role="user", content="How many?")
    (request,) = await site.flow.pending()
    assert "It is 42." in await post(role="tool", toolCallId=request.call_id, content="21")
