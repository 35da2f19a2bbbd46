"""A checkpoint is only a cache: with one, without one or with a bad one, the state is the fold."""

import asyncio
import random
import tempfile
from base64 import b64encode

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test
from msgspec.structs import fields, replace

from tests.runtime import test_interleavings as interleavings
from tests.support.postgres import postgres_url  # noqa: F401
from tests.support.stores import kinds
from treadle import Agent, Image, Principal, ScriptedModel, delete_session, erase, open_store
from treadle.sessions import checkpoint, fold, log
from treadle.sessions.effects import RECORDS, checkpoint_id
from treadle.sessions.log import Log
from treadle.types import Compacted


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(log, "CHECKPOINT_EVENTS", 10)
    monkeypatch.setattr(log, "KEPT_TURNS", 1)
    monkeypatch.setattr(log, "_EVENTS_A_MESSAGE", 0)


@pytest.fixture
async def store(kind, request, tmp_path):
    place = {"sqlite": tmp_path / "log.db", "jsonl": tmp_path}.get(kind)
    store = open_store(place or request.getfixturevalue("postgres_url"))
    async with Agent(ScriptedModel(*"abcdefgh"), store=store) as agent:
        for n in range(8):
            prompt = [f"Secret {n}", Image(bytes([n]) * 20_000)]
            await agent.run(prompt, session="s", id=f"m{n}", principal=Principal("ann"))
    yield store
    await store.aclose()


def assert_same(state, events):
    whole = fold(events)
    for field in fields(whole):
        assert getattr(state, field.name) == getattr(whole, field.name), field.name


async def replay(events, stops, looks):
    """Checkpoint at each stop. Every state that is opened on the way follows the log to its end."""
    with tempfile.TemporaryDirectory() as folder:
        store, readers, seq = open_store(f"{folder}/log.db"), [], 0
        for stop in [*sorted(stops), len(events)]:
            await store.append("s", events[seq:stop], after=seq)
            await store.save_checkpoint("s")
            readers.append(Log(store, "s", skim=True))
            await readers[-1].refresh()
            assert readers[-1]._checkpointed == stop
            seq = stop
            if stop in looks:
                assert_same(readers[-1].state, await store.read("s"))
        for reader in readers:
            assert_same(await reader.refresh(), await store.read("s"))
        await store.aclose()


def test_whatever_has_happened_the_state_equals_the_fold():
    class Conversation(interleavings.Conversation):
        seed = 0

        @rule(seed=st.integers(0, 1000))
        def shuffle(self, seed):
            self.seed = seed

        def teardown(self):
            super().teardown()
            events, chance = asyncio.run(self.disk.read(self.id)), random.Random(self.seed)
            stops = chance.sample(range(1, len(events)), 4)
            asyncio.run(replay(events, stops, stops[:2]))

    run_state_machine_as_test(
        Conversation, settings=settings(max_examples=40, stateful_step_count=20)
    )


@kinds("sqlite", "jsonl", "postgres")
async def test_the_next_message_reads_no_old_event_and_an_old_resend_is_known(store, monkeypatch):
    head = len(await store.read("s"))
    await store.append("s", [Compacted(drop=12, summary="Notes")], after=head)
    await store.save_checkpoint("s")
    async with Agent(model := ScriptedModel("i"), store=store) as agent:
        with monkeypatch.context() as patch:
            patch.setattr(store, "skim", lambda *_: pytest.fail("The past was read."))
            assert (await agent.run("More", session="s")).text == "i"
        assert (await agent.session("s").state()).turns.skipped == 7
        assert model.requests[0].messages[1].parts[1].data == bytes([6]) * 20_000
        resent = await agent.run(["Secret 2", Image(bytes([2]) * 20_000)], session="s", id="m2")
        assert (resent.text, len(model.requests)) == ("c", 1)
        assert_same(await agent.session("s").state(), await store.read("s"))


@kinds("sqlite")
async def test_an_old_turn_that_is_settled_after_the_past_was_read_changes_everywhere(store):
    def wire() -> str:
        raise TimeoutError

    async with Agent(ScriptedModel("x", "y"), tools=[wire], store=store) as agent:
        (call,) = (await agent.session("s").call("wire")).calls
        for _ in range(2):
            await agent.run("Later", session="s")
    session = Agent(ScriptedModel(), tools=[wire], store=store).session("s")
    assert (await session.state()).turns.skipped > 8
    assert_same(await session.state(), await store.read("s"))
    await session.resolve(call.call_id, "Sent.")
    assert_same(await session.state(), await store.read("s"))


@kinds("sqlite")
@pytest.mark.parametrize("fault", ["damaged", "other code", "another log", "shorter", "not data"])
async def test_a_bad_one_is_ignored_and_replaced(store, monkeypatch, fault):
    assert (await store.read_from_checkpoint("s"))[0]
    first, saved = await store.read(record := checkpoint_id("s"))
    events = await store.read("s")
    if fault == "other code":
        monkeypatch.setattr(checkpoint, "_CODE", b"other")
    elif fault in ("another log", "shorter"):
        await store.delete("s")
        events = events[:-5] if fault == "shorter" else [replace(events[0], id="new"), *events[1:]]
        await store.append("s", events, after=0)
        await store.append(record, [first, saved], after=0)
    else:
        pickled = b"cos\nputenv\n(VA\nVB\ntR."
        forged = replace(saved, name=checkpoint._seal(pickled), data=b64encode(pickled).decode())
        damaged = replace(saved, data=saved.data[:99] + saved.data[99:].replace("A", "B", 1))
        await store.delete(record)
        await store.append(record, [first, damaged if fault == "damaged" else forged], after=0)
    assert (await store.read_from_checkpoint("s"))[0] is None
    agent = Agent(ScriptedModel("Fine."), store=store)
    assert (await agent.run("More", session="s")).text == "Fine."
    assert_same((await store.read_from_checkpoint("s"))[0].state, await store.read("s"))


@kinds("sqlite", "jsonl", "postgres")
@pytest.mark.parametrize("remove", [(delete_session, "s"), (erase, "ann")])
async def test_it_goes_with_its_session(store, remove):
    assert len(await store.sessions(parent=RECORDS)) == 1
    await remove[0](store, remove[1])
    assert await store.sessions(parent=RECORDS) == []


@pytest.mark.parametrize("compacted", [False, True])
async def test_one_is_saved_only_if_it_holds_less_than_it_spares(tmp_path, monkeypatch, compacted):
    monkeypatch.undo()
    store = open_store(tmp_path / "log.db")
    async with Agent(ScriptedModel(*"a" * 150), store=store) as agent:
        for _ in range(150):
            await agent.run("Hi", session="s")
        if compacted:
            head = len(await store.read("s"))
            await store.append("s", [Compacted(drop=290, summary="Notes")], after=head)
            await agent.session("s").state()
    assert bool((await store.read_from_checkpoint("s"))[0]) == compacted
    await store.aclose()
