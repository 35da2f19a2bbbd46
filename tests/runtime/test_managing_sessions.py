import asyncio
import json

import pytest

from tests.support.server import Call
from treadle import (
    ApprovalClosed,
    ConfigError,
    SessionBusy,
    StoreError,
    delete_idle_sessions,
    delete_session,
    export_session,
    import_session,
    open_store,
)

REFUND = Call("refund", {"order": "1"})


@pytest.mark.parametrize(
    ("turns", "kept"), [(None, "abc"), (0, ""), (2, "ab"), (-1, "ab"), (3, "abc")]
)
async def test_a_fork_copies_whole_turns_and_leaves_the_original(make_agent, server, turns, kept):
    session = make_agent().session("s")
    for text in "abc":
        await session.run(text)
    before = await session.events()
    await (await session.fork(turns)).run("z")
    assert server.requests[-1].user_texts == [*kept, "z"]
    assert (await session.events())[:-1] == before  # The last says that it has a fork.
    with pytest.raises(StoreError, match="3 turns"):
        await session.fork(4)


async def test_a_fork_carries_no_open_approval(make_agent, bank):
    agent = make_agent(REFUND, tools=[bank.refund(approval=True)])
    [request] = (await agent.run("Go", session="s")).pending
    fork = await agent.session("s").fork()
    with pytest.raises(ApprovalClosed):
        await fork.approve(request.id)
    await fork.resume()
    assert (await agent.pending(), bank.refunds) == ([request], [])


async def test_a_fork_of_a_running_call_has_no_queue_and_guards_it(make_agent, server, bank):
    bank.open.clear()
    session = make_agent(REFUND, REFUND, tools=[bank.refund()]).session("s")
    await session.send("Go")
    await bank.entered.wait()
    await session.send("Queued")
    assert (await (await session.fork()).run("Again")).status == "waiting"
    assert (server.requests[-1].user_texts, bank.refunds) == (["Go", "Again"], ["1"])
    with pytest.raises(SessionBusy):
        await delete_session(session.store, "s")


@pytest.mark.parametrize(
    "resaved", [bytes, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")]
)
async def test_an_export_opens_whole_in_another_store(make_agent, server, bank, tmp_path, resaved):
    session = make_agent(REFUND, tools=[bank.refund()]).session("s")
    await session.run("Go")
    data, other = await export_session(session.store, "s"), open_store(f"{tmp_path}/other/")
    assert await import_session(other, resaved(data)) == "s"
    assert (await other.read("s"))[1:] == (await session.events())[1:]
    await make_agent(store=other).run("More", session="s")
    assert server.requests[-1].results == ["refunded 1"]
    with pytest.raises(StoreError, match="already exists"):
        await import_session(other, data)
    await other.aclose()


async def test_a_bad_export_is_refused_and_leaves_nothing(make_agent):
    session = make_agent().session("s")
    await session.run("Go")
    data = await export_session(session.store, "s")
    whole = json.loads(data)
    events = whole["events"]
    changes = [{"format": 99}, {"events": []}, {"events": events[1:]}, {"events": events[::2]}]
    for bad in [b"", b"\xff", data[:-20], *(json.dumps(whole | it).encode() for it in changes)]:
        with pytest.raises(StoreError):
            await import_session(session.store, bad, id="copy")
    assert await session.store.read("copy") == []


async def test_an_imported_copy_cannot_use_the_originals_approval(make_agent, bank):
    agent = make_agent(REFUND, tools=[bank.refund(approval=True)])
    [request] = (await agent.run("Go", session="s")).pending
    store = agent.session("s").store
    await import_session(store, await export_session(store, "s"), id="copy")
    with pytest.raises(ApprovalClosed):
        await agent.session("copy").approve(request.id)


async def test_a_session_deleted_elsewhere_starts_afresh(make_agent, server):
    agent, other = make_agent(), make_agent()
    await agent.run("old", session="s")
    await delete_session(other.session("s").store, "s")
    await other.run("new", session="s")
    await agent.run("newer", session="s")
    assert server.requests[-1].user_texts == ["new", "newer"]


async def test_deleting_by_age_spares_what_is_new_or_waiting(make_agent, bank):
    agent = make_agent(REFUND, tools=[bank.refund(approval=True)])
    await agent.run("Go", session="waiting")
    await agent.run("Go", session="old")
    store = agent.session("old").store
    await asyncio.sleep(0.02)
    assert await delete_idle_sessions(store, 3600) == []
    assert await delete_idle_sessions(store, 0.01) == ["old"]
    assert [info.id for info in await agent.sessions()] == ["waiting"]


@pytest.mark.parametrize("id", ["", "a\0", "\ud83d", "x" * 300, 7])
def test_an_unusable_id_is_refused(make_agent, id):
    with pytest.raises(ConfigError, match="session's id"):
        make_agent().session(id)


async def test_a_damaged_log_costs_only_its_own_session(make_agent, bank, tmp_path, caplog):
    options = {"tools": [bank.refund(approval=True)], "store": f"{tmp_path}/logs/"}
    async with make_agent(**options) as agent:
        for session in ("hurt", "sound", "idle"):
            await agent.call("refund", {"order": session}, session=session)
        await agent.run("Forget it", session="idle")
    log = tmp_path / "logs/hurt.jsonl"
    log.write_bytes(log.read_bytes().replace(b"TurnStarted", b"TurnStArted"))
    agent = make_agent(**options)
    assert [request.session for request in await agent.pending()] == ["sound"]
    assert await agent.unsettled() == []
    assert await delete_idle_sessions(agent.session("idle").store, 0) == ["idle"]
    assert ("hurt" in caplog.text, log.exists()) == (True, True)
