"""Large images and files are kept beside the events, and no caller has to know."""

import asyncio
import random
import sqlite3
import tracemalloc
from base64 import b64encode
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.support.stores import kinds
from treadle import (
    Agent,
    File,
    Image,
    Principal,
    ScriptedModel,
    StoreError,
    Workflow,
    delete_session,
    erase,
    export_session,
    import_session,
    open_store,
    tool,
)
from treadle.runtime.turn import step
from treadle.types import InputQueued, Message, PluginEvent
from treadle.types.messages import media_in

pytestmark = kinds("sqlite", "jsonl", "postgres")


def picture(seed, size=50_000):
    return Image(b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(size), name=f"{seed}.png")


def sent(request):
    return [part.data for message in request.messages for part in media_in(message)]


def kept(kind, where):
    """The bytes that the store keeps outside its events."""
    if kind == "jsonl":
        return [path.read_bytes() for path in Path(where).glob("*.files/*")]
    with closing((sqlite3 if kind == "sqlite" else psycopg).connect(where)) as db:
        return [data for (data,) in db.execute("SELECT data FROM treadle_attachments")]


@tool(read_only=True)
def screenshot() -> Image:
    return picture("screen")


async def test_a_new_process_sends_and_returns_them_whole(store, other):
    prompt = ["Compare", picture(1), File(b"%PDF" * 9000, name="a.pdf")]
    async with Agent(ScriptedModel("Done."), tools=[screenshot], store=store) as agent:
        await agent.session("s").call("screenshot", id="shot")
        await agent.run(prompt, session="s", id="first")
        await agent.session("s").call("screenshot")
    model = ScriptedModel("Again.")
    async with Agent(model, tools=[screenshot], store=other) as agent:
        session = agent.session("s")
        assert [it.data for it in media_in((await session.state()).history[0])] == [b"", b""]
        assert (await session.run(prompt, id="first")).text == "Done."
        for result in (await session.result(), await session.call("screenshot", id="shot")):
            assert result.calls[0].content[0].data == picture("screen").data
        await session.run("And now?")
        assert sent(model.requests[0]) == [prompt[1].data, prompt[2].data]
        logged = next(it for it in await session.events() if it.id == "first")
        assert logged.message.parts[1].data == prompt[1].data
        assert (await other.event("s", logged.seq)).message.parts[1].data == prompt[1].data


async def test_a_workflow_replays_a_step_with_its_bytes(store, other):
    async def check(flow, _: str) -> int:
        image = await flow.call(screenshot)
        await flow.receive("go")
        return len(image.data)

    async with Workflow(check, store=store) as workflow:
        await workflow.run("", session="run")
    async with Workflow(check, store=other) as workflow:
        assert (await workflow.session("run").signal("go")).output == picture("screen").size


async def test_forks_and_exports_stay_whole_and_the_last_deletion_removes_the_bytes(
    kind, where, store
):
    image = picture(2)
    agent = Agent(ScriptedModel("One.", "Two."), store=store).bind(Principal("ann"))
    for _ in range(2):
        await agent.run(["See", image], session="s")
    assert kept(kind, where) == [image.data]
    await agent.session("s").fork(id="fork")
    assert kept(kind, where) == [image.data] * (2 if kind == "jsonl" else 1)
    await delete_session(store, "s")
    export = await export_session(store, "fork")
    assert b64encode(image.data) in export
    await import_session(elsewhere := open_store("memory"), export)
    assert (await elsewhere.read("fork"))[1].message.parts[1].data == image.data
    await erase(store, "ann")
    assert kept(kind, where) == []


async def test_sessions_that_share_bytes_come_and_go_at_once(kind, where, store, other):
    async def visit(store, id):
        for _ in range(5):
            await store.append(id, [InputQueued(Message("user", (picture(3),)))], after=0)
            assert (await store.read(id))[0].message.parts[0].data == picture(3).data
            await store.delete(id)

    await asyncio.gather(*(visit((store, other)[n % 2], f"s{n}") for n in range(6)))
    assert kept(kind, where) == []


async def test_naming_another_session_s_attachment_writes_nothing(store):
    await store.append("ann", [InputQueued(Message("user", (picture(4),)))], after=0)
    (skimmed,), _ = await store.skim("ann")
    for message in (skimmed.message, Message("user", (Image(stored=("../ann.jsonl", 1)),))):
        with pytest.raises(StoreError, match="lacks its attachment"):
            await store.append("bo", [InputQueued(message)], after=0)
    assert await store.read("bo") == []


async def test_an_image_in_plain_data_stays_where_it_is(kind, where, store):
    await store.append("s", [PluginEvent("note", {"image": picture(5)})], after=0)
    assert (await store.read("s"))[0].data["image"]["data"] == b64encode(picture(5).data).decode()
    assert kept(kind, where) == []


async def test_damaged_bytes_are_an_error_and_the_session_can_be_deleted(kind, where, store):
    await store.append("s", [InputQueued(Message("user", (picture(6),)))], after=0)
    if kind == "jsonl":
        next(Path(where).glob("s.files/*")).write_bytes(b"other")
    else:
        with closing((sqlite3 if kind == "sqlite" else psycopg).connect(where)) as db:
            db.execute("UPDATE treadle_attachments SET data = substr(data, 2)")
            db.commit()
    with pytest.raises(StoreError, match="lacks its attachment"):
        await store.read("s")
    await delete_session(store, "s")
    assert kept(kind, where) == []


async def test_a_heavy_session_opens_lightly_and_says_what_it_leaves_out(store, monkeypatch):
    images = [picture(n, 200_000) for n in range(30)]
    async with Agent(ScriptedModel(*["Seen."] * 30), store=store) as agent:
        for image in images:
            await agent.run(["See", image], session="s")
    monkeypatch.setattr(step, "_MAX_MEDIA_BYTES", 1_000_000)
    async with Agent(model := ScriptedModel("Yes.", "No."), store=store) as agent:
        tracemalloc.start()
        try:
            await agent.session("s").state()
            assert tracemalloc.get_traced_memory()[1] < 1_000_000
        finally:
            tracemalloc.stop()
        result = await agent.run("Which is best?", session="s")
        assert sent(model.requests[0]) == [image.data for image in images[-2:]]
        assert result.left_out == tuple(images[:-2])
        assert "no room for this attachment: 0.png" in model.requests[0].messages[0].text
        large = picture("large", 1_100_000)
        assert (await agent.run(["And?", large], session="s")).left_out == tuple(images[-2:])
        assert sent(model.requests[1]) == [large.data]
