"""Titles, versions and search, over HTTP."""

import pytest
from msgspec.structs import replace

from treadle import Blocked, ModelError, Reply, ToolCall
from treadle.plugins import Memory
from treadle.sessions import erase


@pytest.mark.parametrize("plugins", [[], [Memory()]])
async def test_a_search_finds_only_what_its_user_can_read(serve, model, plugins):
    def show(message):
        return replace(message, text=message.text.replace("margin", "…"))

    site = await serve({"plugins": plugins}, show=show)
    sessions = []
    for user, answer in [(site.alice, "Kettles have a margin."), (site.bob, "Kettles, Bob.")]:
        model.reply(answer)
        await user.settled(session := await user.start("Tell me"))
        sessions.append(session)

    async def found(query):
        rows = (await site.alice.get("/sessions", params={"query": query})).json()
        return [(row["id"], row["passage"]) for row in rows]

    assert await found('kettle "OR" *') == [(sessions[0], "Kettles have a ….")]
    assert await found("margin") == await found("Bob") == await found("\0") == []
    await site.alice.delete(f"/sessions/{sessions[0]}")
    assert await found("kettle") == []


async def test_titles_and_versions_are_their_owners_and_go_with_the_session(serve, model):
    site = await serve()
    alice = site.alice
    model.reply("One.")
    await alice.settled(session := await alice.start("Count", id="m"))
    path, version = f"/sessions/{session}", {"message": "m", "id": "v"}
    assert (await site.bob.post(path, json={"title": "Mine"})).status_code == 404
    assert (await site.bob.post(f"{path}/versions", json=version)).status_code == 404
    for bad in ({"message": "other"}, {"message": "m", "text": " "}):
        assert (await alice.post(f"{path}/versions", json=bad)).status_code == 422

    await alice.post(path, json={"title": "Numbers", "pinned": True})
    model.reply("Uno.")
    [new] = {(await alice.post(f"{path}/versions", json=version)).json()["session"] for _ in "ab"}
    assert (await alice.settled(new)).texts == ["Count", "Uno."]
    marks = (await alice.get("/marks")).json()
    assert marks[session]["title"] == "Numbers" and marks[new]["of"] == session
    assert len(await site.agent.sessions()) == 2 and (await site.bob.get("/marks")).json() == {}

    await alice.delete(path)
    assert "Numbers" not in (await alice.get("/marks")).text
    await erase(site.agent.session(new).store, "alice")
    assert (await alice.get("/marks")).json() == {}


async def test_an_older_version_does_not_repeat_what_a_newer_one_did(serve, model):
    booked = []

    def book(room: int) -> None:
        booked.append(room)

    alice = (await serve({"tools": [book]})).alice
    model.reply("Shall I?")
    await alice.settled(old := await alice.start("Room 4", id="m"))
    model.reply(ToolCall("1", "book", {"room": 4}))
    model.reply("Booked.")
    new = await alice.post(f"/sessions/{old}/versions", json={"message": "m"})
    await alice.settled(new.json()["session"])
    model.reply(ToolCall("2", "book", {"room": 4}))
    await alice.post(f"/sessions/{old}/messages", json={"text": "Yes"})
    [request] = (await alice.settled(old, "waiting")).pending
    assert "already had its effect" in request["reason"] and booked == [4]


async def test_a_reply_that_is_continued_after_a_failure_is_one_message(serve, model):
    site = await serve()
    model.reply("One, ", Reply(finish_reason="length"))
    model.say("two, ", ModelError("Gone."))
    session = await site.alice.start("Count")
    assert (await site.alice.settled(session, "error")).texts[1] == "One, two, "
    model.reply("three.")
    await site.alice.post(f"/sessions/{session}/resume", json={})
    await site.alice.settled(session)
    shown = (await site.alice.get(f"/sessions/{session}/messages")).json()["messages"]
    assert [it["text"] for it in shown if it["role"] == "assistant"] == ["One, two, three."]


async def test_a_blocked_message_can_be_edited_and_not_regenerated(serve, model):
    def no_pins(text):
        if "PIN" in text:
            raise Blocked("No PINs.")

    alice = (await serve({"check_input": [no_pins]})).alice
    await alice.settled(session := await alice.start("My PIN is 1234", id="m"), "error")
    path = f"/sessions/{session}/versions"
    refused = await alice.post(path, json={"message": "m"})
    assert refused.status_code == 422 and "Edit it" in refused.text
    model.reply("Hi.")
    new = (await alice.post(path, json={"message": "m", "text": "Hello"})).json()["session"]
    assert (await alice.settled(new)).texts == ["Hello", "Hi."]
