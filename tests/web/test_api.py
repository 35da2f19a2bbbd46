import asyncio
import base64

import pytest
from fastapi import FastAPI

from tests.support.postgres import postgres_url  # noqa: F401
from tests.support.server import Answer, Call, Server, Think
from tests.support.waiting import until
from tests.web.hosting import Puppet, User, by_bearer, hosted
from treadle import Agent, File, Image, Prompt, StoreError, System, ToolCall
from treadle.web import create_app


async def test_a_run_outlives_its_connection_and_a_client_catches_up(serve, model):
    alice = (await serve()).alice
    model.reply("First answer.")
    session = await alice.start("One")
    seen = await alice.settled(session)
    await alice.post(f"/sessions/{session}/messages", json={"text": "Two"})
    model.say("Second ")
    async with alice.watch(session) as view:
        await view.until(lambda: view.text)
    model.say("answer")
    async with alice.watch(session, headers={"last-event-id": str(seen.seq)}) as view:
        await view.until(lambda: view.text == "Second answer")
        model.reply(".")
        await view.until(lambda: view.phase == "complete")
    assert (list(view.messages), view.texts, view.text) == ([2, 3], ["Two", "Second answer."], "")


async def test_text_that_came_between_ticks_is_rendered_though_no_more_comes(
    serve, model, monkeypatch
):
    monkeypatch.setattr("treadle.web.sse._KEEP_ALIVE_SECONDS", 600)
    site = await serve()
    async with site.alice.watch(await site.alice.start()) as view:
        model.say("Be ")
        await view.until(lambda: view.text)
        model.say("**bold**")
        await view.until(lambda: "<strong>bold" in view.received)
    assert view.text == "Be **bold**"


async def test_a_resent_message_runs_once(serve, model):
    alice = (await serve()).alice
    model.reply("Once.")
    sessions = set(await asyncio.gather(*(alice.start("Hi", id="m1") for _ in range(3))))
    session = sessions.pop()
    await alice.post(f"/sessions/{session}/messages", json={"text": "Hi", "id": "m1"})
    assert (await alice.settled(session)).texts == ["Hi", "Once."]
    assert (sessions, len(model.requests)) == (set(), 1)


async def test_a_client_that_does_not_read_holds_nothing_up(serve, model):
    site = await serve()
    session = await site.alice.start()
    async with site.alice.watch(session) as view:
        for _ in range(8):  # Far more than a socket's buffers hold.
            model.say("x" * 1_000_000)
            await asyncio.sleep(0.07)
        model.reply()
        assert len((await site.agent.session(session).wait()).text) == 8_000_000
        await view.until(lambda: view.phase == "complete")
    assert len(view.texts[1]) == 8_000_000


async def test_no_prompt_provider_state_or_secret_argument_is_sent(serve):
    arguments = {"cents": 5, "note": "private-note"}
    script = [Answer([Think("Hm."), Call("refund", arguments)], delay=0.01), "Done."]
    async with Server(*script) as provider:
        site = await serve({"model": provider.model("anthropic")})
        session = await site.alice.start()
        async with site.alice.watch(session) as view:
            await view.until(lambda: view.phase == "waiting")
            path = f"/sessions/{session}/approvals/{view.pending[0]['id']}"
            await site.alice.post(path, json={"approved": True})
            await view.until(lambda: view.phase == "complete")
    signature = provider.requests[1].body["messages"][1]["content"][0]["signature"]
    assert view.messages[2]["arguments"] == {"cents": 5, "note": "[redacted]"}
    assert [s for s in ("private-note", "secret system", signature) if s in view.received] == []


async def test_arguments_are_withheld_where_their_redaction_is_unknown(model, tools):
    instructions = lambda context: Prompt(System("Hi."), *tools)  # noqa: E731
    agent = Agent(model, instructions=instructions, store="memory")
    model.reply(ToolCall("1", "refund", {"cents": 5, "note": "private-note"}))
    async with agent, hosted(create_app(agent, anonymous=True)) as url, User(url) as user:
        view = await user.settled(await user.start(), "waiting")
    assert view.pending[0]["arguments"]["cents"] == 5 and "private-note" not in view.received


async def test_replicas_share_a_session(serve, model, refunds):
    one, two = await serve(), await serve()
    model.reply(ToolCall("1", "refund", {"cents": 5}))
    model.reply("Done.")
    session = await one.alice.start()
    async with one.alice.watch(session) as view:
        await view.until(lambda: view.phase == "waiting")
        path = f"/sessions/{session}/approvals/{view.pending[0]['id']}"
        both = (site.alice.post(path, json={"approved": True}) for site in (two, one))
        assert sorted(r.status_code for r in await asyncio.gather(*both)) == [204, 409]
        await view.until(lambda: view.phase == "complete")
    assert refunds == [5]


@pytest.mark.needs("initdb")
async def test_on_postgres_one_replica_streams_another_steers_and_a_third_approves(
    serve,
    model,
    refunds,
    postgres_url,  # noqa: F811
):
    one, two, three = [(await serve({"store": postgres_url})).alice for _ in range(3)]
    session = await three.start("Hi")
    async with one.watch(session) as view:
        model.say("Live")
        await view.until(lambda: view.text == "Live")
        await two.post(f"/sessions/{session}/messages", json={"text": "Refund me", "steer": True})
        model.reply()
        model.reply(ToolCall("1", "refund", {"cents": 5}))
        await view.until(lambda: view.phase == "waiting")
        path = f"/sessions/{session}/approvals/{view.pending[0]['id']}"
        await three.post(path, json={"approved": True})
        model.reply("Done.")
        await view.until(lambda: view.phase == "complete")
    assert (view.texts, refunds) == (["Hi", "Live", "Refund me", "Refunded.", "Done."], [5])


async def test_turns_go_to_workers_where_there_is_a_dispatcher(serve, model):
    worker, jobs = (await serve()).agent, []

    class Dispatcher:
        async def dispatch(self, agent, session):
            jobs.append(asyncio.create_task(worker.session(session).work()))

    unused = Puppet()
    site = await serve({"dispatcher": Dispatcher(), "model": unused})
    model.reply("From the worker.")
    view = await site.alice.settled(await site.alice.start("Hi"))
    assert (view.texts, unused.requests) == (["Hi", "From the worker."], [])
    await asyncio.gather(*jobs)


async def test_only_a_turn_that_nobody_runs_is_offered_for_resuming(
    serve, model, refunds, monkeypatch
):
    monkeypatch.setattr(Agent, "keep_waking", lambda agent: None)  # As for a turn that it leaves.
    site = await serve()
    model.reply(ToolCall("1", "refund", {"cents": 5}))
    left = await site.alice.start()
    request = (await site.alice.settled(left, "waiting")).pending[0]
    slow = await site.alice.start()
    await until(lambda: len(model.requests) == 2)
    async with site.alice.watch(slow) as running, site.alice.watch(left) as view:
        await site.agent.session(left).decide(request["id"], True)
        await view.until(lambda: view.resumable)
        model.reply("Slow.")
        await running.until(lambda: running.phase == "complete")
        await site.alice.post(f"/sessions/{left}/resume", json={})
        model.reply("Done.")
        await view.until(lambda: view.phase == "complete")
    assert refunds == [5] and '"resumable":true' not in running.received


async def test_a_client_tool_parks_the_turn_until_its_owner_answers(serve, model):
    site = await serve(can_approve=lambda user, request: True)
    model.reply(ToolCall("1", "locate", {}))
    session = await site.alice.start()
    id = (await site.alice.settled(session, "waiting")).pending[0]["id"]
    answer, approve = (f"/sessions/{session}/{kind}/{id}" for kind in ("answers", "approvals"))
    assert (await site.bob.post(answer, json={"result": "Mars"})).status_code == 404
    assert (await site.bob.post(approve, json={"approved": False})).status_code == 403
    await site.alice.post(answer, json={"result": {"city": "Oslo"}})
    model.reply("In Oslo.")
    assert (await site.alice.settled(session)).texts[1] == '{"city":"Oslo"}'


async def test_attachments_reach_the_model_and_come_back_inert(serve, model):
    site = await serve()
    data = base64.b64encode(b"<script>").decode()
    files = [
        {"data": data, "media_type": "image/PNG"},
        {"data": data, "media_type": "image/svg+xml", "name": 'a"\r\né.svg'},
    ]
    model.reply("Seen.")
    session = await site.alice.start("", attachments=files)
    shown = (await site.alice.settled(session)).messages[0]["attachments"]
    assert [type(part) for part in model.requests[0].messages[0].parts] == [Image, File]
    path = f"/sessions/{session}/attachments"
    image, svg = [await site.alice.get(f"{path}/{file['id']}") for file in shown]
    assert (image.headers["content-type"], image.content) == ("image/png", b"<script>")
    assert svg.headers["content-type"] == "application/octet-stream"
    assert (await site.bob.get(f"{path}/{shown[0]['id']}")).status_code == 404
    assert (await site.alice.get(f"{path}/2-0")).status_code == 404


async def test_fork_page_and_delete(serve, model):
    alice = (await serve()).alice
    model.reply("A")
    model.reply("B")
    session = await alice.start("One")
    await alice.post(f"/sessions/{session}/messages", json={"text": "Two"})
    await alice.settled(session)
    page = (await alice.get(f"/sessions/{session}/messages?before=3&last=2")).json()
    assert (page["earlier"], [m["text"] for m in page["messages"]]) == (1, ["A", "Two"])
    assert (await alice.post(f"/sessions/{session}/fork", json={"turns": 3})).status_code == 422
    fork = (await alice.post(f"/sessions/{session}/fork", json={"turns": 1})).json()["session"]
    assert (await alice.settled(fork)).texts == ["One", "A"]
    assert (await alice.delete(f"/sessions/{session}")).status_code == 204
    assert [info["id"] for info in (await alice.get("/sessions")).json()] == [fork]


async def test_the_inspector_shows_the_request_that_was_sent(serve):
    async with Server(Call("add", {"a": 1, "b": 2}), "3", key="sk-private") as provider:
        site = await serve({"model": provider.model()}, can_inspect=lambda user: True)
        session = await site.alice.start()
        await site.alice.settled(session)
    steps = (await site.alice.get(f"/sessions/{session}/steps")).json()
    shown = await site.alice.get(f"/sessions/{session}/steps/2")
    assert [[call["name"] for call in step["calls"]] for step in steps] == [["add"], []]
    assert shown.json()["body"] == provider.requests[1].body and "sk-private" not in shown.text
    assert (await site.alice.get(f"/sessions/{session}/steps/3")).status_code == 404
    assert (await site.bob.get(f"/sessions/{session}/steps/1")).status_code == 404


async def test_it_works_mounted_in_fastapi(model):
    agent, parent = Agent(model, store="memory"), FastAPI()
    parent.mount("/{tenant}/chat", create_app(agent, authenticate=by_bearer))
    model.reply("Mounted.")
    async with agent, hosted(parent) as url, User(f"{url}/help/chat") as user:
        assert (await user.settled(await user.start())).texts[1] == "Mounted."
        for path in ("", "/static/treadle.js", "/readyz"):
            response = await user.get(f"{url}/help/chat{path}", follow_redirects=True)
            assert response.status_code == 200


async def test_readiness_follows_the_store_and_health_does_not(serve, monkeypatch):
    site = await serve()

    async def statuses():
        probes = (f"{site.url}/healthz", f"{site.url}/readyz")
        return [(await site.nobody.get(p, headers={"host": "pod"})).status_code for p in probes]

    async def down(*_):
        raise StoreError("No answer from db.internal.")

    assert await statuses() == [200, 200]
    for method in ("read", "read_from_checkpoint"):
        monkeypatch.setattr(site.agent.open_store, method, down)
    assert await statuses() == [200, 503]
    refused = await site.alice.post("/sessions", json={"text": "Hi"})
    assert refused.status_code == 503 and "db.internal" not in refused.text


async def test_a_closed_agent_is_an_outage_and_no_fault_of_the_request(serve):
    site = await serve()
    await site.agent.aclose()
    refused = await site.alice.post("/sessions", json={"text": "Hi"})
    assert refused.status_code == 503 and "closed" in refused.text


async def test_closing_ends_streams_and_readiness(serve):
    site = await serve()
    async with site.alice.watch(await site.alice.start()) as view:
        site.app.state.closing.set()
        with pytest.raises(StopAsyncIteration):
            await view.until(lambda: False)
    assert (await site.nobody.get(f"{site.url}/readyz")).status_code == 503
