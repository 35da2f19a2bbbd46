"""A tool that a client runs has its effect once, or a person is told that it is in doubt."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from tests.support.waiting import until
from treadle import OutcomeUnknown, ProxyTool, ToolCall, tool

PAY = ToolCall("1", "pay", {})
ASK = {
    "ag-ui": {
        "threadId": "a/b",
        "runId": "r",
        "messages": [{"id": "m", "role": "user", "content": "Go"}],
    },
    "vercel": {
        "id": "a/b",
        "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go"}]}],
    },
}
each_protocol = pytest.mark.parametrize("protocol", ASK)


def wallet(**facts):
    return {"tools": [ProxyTool("pay", "Pay from the browser's wallet.", {}, **facts)]}


@tool(redact="note")
def wire(cents: int, note: str = "") -> str:
    """Send money."""
    raise OutcomeUnknown("The bank hung up.")


async def chunks(site, protocol, **more):
    lines = (await site.alice.post(f"/{protocol}", json=ASK[protocol] | more)).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def would_run(told):
    """The tools that a client runs on hearing this: AG-UI's those with no result."""
    done = {chunk["toolCallId"] for chunk in told if chunk["type"] == "TOOL_CALL_RESULT"}
    names = (
        chunk.get("toolName") or chunk.get("toolCallName")
        for chunk in told
        if not chunk.get("providerExecuted") and chunk.get("toolCallId") not in done
    )
    return list(filter(None, names))


async def open_chat(page, site, session, pay):
    await page.goto(site.url)
    await page.evaluate(
        f"""async (session) => {{
            const {{ createChat }} = await import("./static/treadle.js");
            const headers = {{ authorization: "Bearer alice" }};
            const chat = createChat({{ session, headers, tools: {{ pay: {pay} }} }});
            await new Promise(chat.subscribe);
        }}""",
        session,
    )


@pytest.mark.parametrize(("facts", "grants"), [({}, 1), ({"idempotent": True}, 4)])
async def test_a_call_is_granted_to_one_client_unless_it_may_repeat(serve, model, facts, grants):
    replicas = [await serve(wallet(**facts)) for _ in range(2)]
    alice, bob = replicas[0].alice, replicas[0].bob
    model.reply(PAY)
    session = await alice.start()
    id = (await alice.settled(session, "waiting")).pending[0]["id"]
    path = f"/sessions/{session}/claims/{id}"

    async def claim(client):
        response = await replicas[client % 2].alice.post(path, json={"client": str(client)})
        return response.json()["granted"]

    assert (await bob.post(path, json={"client": "bob"})).status_code == 404
    granted = await asyncio.gather(*map(claim, range(4)))
    assert sum(granted) == grants and await claim(granted.index(True))
    assert (await alice.get("/sessions")).json()[0]["waiting"]
    await alice.post(f"/sessions/{session}/answers/{id}", json={"result": "Paid."})
    assert (await alice.post(path, json={"client": "late"})).status_code == 409


@pytest.mark.needs("chromium")
async def test_one_of_two_devices_runs_a_tool_and_its_error_is_told(serve, page, model):
    site, runs = await serve(wallet()), []
    session = await site.alice.start()
    for device in (page, await page.context.browser.new_page()):
        await device.expose_function("count", lambda: runs.append(1))
        await open_chat(device, site, session, "() => count().then(() => Promise.reject('Empty.'))")
    model.reply(PAY)
    model.reply("Sorry.")
    assert (await site.alice.settled(session)).texts[1] == "Empty." and runs == [1]


@pytest.mark.needs("chromium")
@pytest.mark.parametrize("leaves", ["reloads", "closes"])
async def test_a_tab_that_leaves_in_mid_call_leaves_an_outcome_for_a_person_to_settle(
    serve, page, model, leaves
):
    site, runs, tab = await serve(wallet()), [], await page.context.new_page()
    await tab.expose_function("count", lambda: runs.append(1))
    model.reply(PAY)
    session = await site.alice.start()
    await open_chat(tab, site, session, "() => new Promise(() => count())")
    await until(lambda: runs)
    if leaves == "closes":
        await tab.close(run_before_unload=True)
    else:
        await open_chat(tab, site, session, "count")
    assert (await site.alice.settled(session, "idle")).messages[1]["status"] == "unknown"
    assert runs == [1]

    await page.goto(f"{site.url}/?session={session}#token=alice")
    card = page.get_by_role("group", name="pay has an unknown outcome")
    await card.get_by_role("textbox").fill("Receipt 7.")
    await card.get_by_role("button", name="It took effect").press("Enter")
    await expect(card).to_be_hidden()
    await expect(page.get_by_role("textbox", name="Message")).to_be_focused()
    model.reply("Good.")
    await site.agent.session(session).run("And?")
    assert "It took effect. Receipt 7." in repr(model.requests[-1].messages)


@pytest.mark.needs("chromium")
async def test_a_waiting_tab_stops_the_turn_of_a_silent_one_whose_result_still_counts(
    serve, page, model
):
    site, runs = await serve(wallet()), []
    model.reply(PAY)
    session = await site.alice.start()
    id = (await site.alice.settled(session, "waiting")).pending[0]["id"]
    claim, answer = (f"/sessions/{session}/{kind}/{id}" for kind in ("claims", "answers"))
    await site.alice.post(claim, json={"client": "silent", "seconds": 600})
    await page.clock.install()
    await page.expose_function("count", lambda: runs.append(1))
    async with page.expect_response(f"**{claim}") as refusal:
        await open_chat(page, site, session, "count")
    assert await (await refusal.value).json() == {"granted": False}
    assert (await site.alice.post(claim, json={"client": "silent", "seconds": 0.5})).is_success

    async def is_stopped():
        await page.clock.run_for(5000)
        await asyncio.sleep(0.1)
        return (await site.agent.session(session).state()).unknown

    await until(is_stopped)
    late = [await site.alice.post(answer, json={"result": "Receipt 7."}) for _ in range(2)]
    assert [response.status_code for response in late] == [204, 409] and runs == []
    model.reply("Good.")
    await site.agent.session(session).run("And?")
    assert "Receipt 7." in repr(model.requests[-1].messages)


@pytest.mark.needs("chromium")
async def test_a_result_that_cannot_be_sent_is_no_error_and_holds_nothing_up(serve, page, model):
    site = await serve(wallet())
    model.reply(PAY)
    model.reply("Paid.")
    session = await site.alice.start()
    await open_chat(page, site, session, "() => ({ wei: 1n })")
    call = (await site.alice.settled(session)).messages[1]
    assert call["status"] == "ok" and call["result"].startswith("The tool ran, but")


async def test_only_an_approver_sees_and_settles_an_unknown_outcome(serve, model):
    site, strict = await serve({"tools": [wire]}), await serve({"tools": [wire]}, can_approve=None)
    model.reply(ToolCall("1", "wire", {"cents": 5, "note": "private"}))
    model.reply("I do not know.")
    session = await site.alice.start()
    [call] = (await site.alice.settled(session)).unknown
    assert call["arguments"] == {"cents": 5, "note": "[redacted]"}
    assert (await strict.alice.settled(session)).unknown == []
    assert (await strict.alice.delete(f"/sessions/{session}")).status_code == 409
    path = f"/sessions/{session}/outcomes/{call['id']}"
    for user, status in [
        (site.bob, 404),
        (strict.alice, 403),
        (site.alice, 204),
        (site.alice, 409),
    ]:
        assert (await user.post(path, json={"result": "It arrived."})).status_code == status
    assert (await strict.alice.delete(f"/sessions/{session}")).is_success


@each_protocol
async def test_a_turn_that_is_told_again_does_not_run_a_tool_again(serve, model, protocol):
    site = await serve(wallet())
    model.reply(PAY)
    assert would_run(await chunks(site, protocol)) == ["pay"]
    again = await chunks(site, protocol)
    assert would_run(again) == [] and "may have done so" in str(again[-1])

    [request] = await site.agent.pending()
    model.reply("Done.")
    await site.agent.session(request.session).answer(request.id, "Paid.")
    again = await chunks(site, protocol)
    assert would_run(again) == [] and "Paid." in str(again)


@each_protocol
async def test_a_client_is_not_told_to_run_what_a_policy_denies(serve, model, protocol):
    site = await serve(wallet() | {"policies": [lambda *_: False]})
    model.reply(PAY)
    model.reply("I may not.")
    told = await chunks(site, protocol)
    assert would_run(told) == [] and "A policy denies" in str(told)


@each_protocol
async def test_a_client_is_told_to_run_a_tool_only_once_it_is_approved(serve, model, protocol):
    site = await serve(wallet(approval=True))
    model.reply(PAY)
    assert would_run(await chunks(site, protocol)) == ["allow_pay"]
    [request] = await site.agent.pending()
    yes = {"approved": True}
    part = {"type": "tool", "state": "approval-responded", "approval": {"id": request.id, **yes}}
    decision = {
        "ag-ui": {"resume": [{"interruptId": request.id, "status": "resolved", "payload": yes}]},
        "vercel": {"messages": [{"id": "r", "role": "assistant", "parts": [part]}]},
    }
    assert would_run(await chunks(site, protocol, **decision[protocol])) == ["pay"]


@each_protocol
async def test_an_approval_shows_the_arguments_that_will_be_used(serve, model, protocol):
    @tool(approval=True)
    def purge(folder: str, recursive: bool = True) -> None:
        """Empty a folder."""

    model.reply(ToolCall("1", "purge", {"folder": "a"}))
    assert "recursive" in str(await chunks(await serve({"tools": [purge]}), protocol))


@each_protocol
async def test_a_client_stops_its_turn_by_the_id_of_its_thread(serve, model, protocol):
    site = await serve()
    async with site.alice.stream("POST", f"/{protocol}", json=ASK[protocol]) as response:
        session = site.agent.session(response.headers["x-treadle-session"])
    await until(lambda: model.requests)
    await site.bob.post("/threads/a%2Fb/stop", json={})
    assert not (await session.state()).turn.stop
    await site.alice.post("/threads/a%2Fb/stop", json={})
    assert (await session.wait()).status == "cancelled"
