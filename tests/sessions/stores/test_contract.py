"""What every store does."""

import asyncio
import math
import random
from contextlib import suppress

import pytest
from msgspec.structs import replace

from tests.support.stores import kinds, notes, values
from treadle.errors import SessionBusy, StoreError
from treadle.sessions.effects import store_identity
from treadle.sessions.store import SessionInfo
from treadle.types import events as log
from treadle.types.messages import Image, Message, Text

pytestmark = kinds("memory", "jsonl", "sqlite", "postgres")


def asked(at):
    request = log.Pending(
        id="r",
        session="s",
        call_id="c",
        tool="refund",
        arguments={},
        principal=None,
        asked_at=at,
        expires_at=at + 1,
    )
    return log.ApprovalAsked(request, "c", at=at)


async def listed(store, **filters):
    return [info.id for info in await store.sessions(**filters)]


async def test_an_empty_store_has_nothing(store):
    assert await store.read("s") == []
    assert await store.append("s", [], after=0, durable=True) == []
    await store.delete("s")
    assert await store.sessions() == []


async def test_events_are_numbered_and_come_back_as_they_went_in(store):
    text = 'NUL \0, \x1e, \u2028, \r\n, 🧵, ? %s and ,"more":true}'
    events = [
        log.InputQueued(Message("user", (Text(text), Image(bytes(range(256)))))),
        log.Compacted(replace={3: Message("user", "short")}),
        *notes({"more": True}, 2**70, "x" * 300_000),
    ]
    expected = [replace(event, seq=seq) for seq, event in enumerate(events, 1)]
    assert await store.append("s", events, after=0) == expected
    for after in range(7):
        assert await store.read("s", after) == expected[after:]
    assert await store.read("s", -1) == expected


async def test_a_long_log_is_read_whole(store):
    await store.append("s", notes(*range(2500)), after=0)
    assert values(await store.read("s")) == list(range(2500))
    assert values(await store.read("s", 1499)) == list(range(1499, 2500))


async def test_an_append_returns_what_its_caller_had_missed(store):
    await store.append("s", notes("a", "b"), after=0)
    news = await store.append("s", notes("c"), after=1)
    assert [(event.seq, event.data) for event in news] == [(2, "b"), (3, "c")]
    assert values(await store.append("s", [], after=2, durable=True)) == ["c"]


async def test_a_retried_append_lands_once(store):
    events = notes("a", "b")
    first = await store.append("s", events, after=0)
    assert await store.append("s", events, after=0, durable=True) == first == await store.read("s")
    claim, more = await store.claim("s"), notes("c")
    for _ in range(2):
        assert values(await store.append("s", more, after=2, claim=claim)) == ["c"]
    await store.release(claim)


async def test_of_exclusive_appends_at_once_one_lands(store):
    for after in range(5):
        tries = (store.append("s", notes(n), after=after, exclusive=True) for n in range(10))
        results = await asyncio.gather(*tries)
        assert len(events := await store.read("s", after)) == 1
        assert results == [events] * 10


async def test_a_holder_misses_nothing_that_is_sent_between_its_appends(store):
    claim, seen = await store.claim("s"), []

    async def hold():
        for _ in range(40):
            seen.extend(await store.append("s", notes("own"), after=len(seen), claim=claim))

    async def send():
        after = 0
        for _ in range(20):
            after += len(await store.append("s", notes("sent"), after=after))

    await asyncio.gather(hold(), send())
    events = await store.read("s")
    assert (len(events), events[: len(seen)]) == (60, seen)
    await store.release(claim)


async def test_appends_at_once_are_all_kept_and_never_interleaved(store):
    await asyncio.gather(*(store.append("s", notes(n, n), after=0) for n in range(30)))
    events = await store.read("s")
    assert [event.seq for event in events] == list(range(1, 61))
    assert values(events[::2]) == values(events[1::2])
    assert sorted(values(events[::2])) == list(range(30))


async def test_a_refused_append_does_not_spoil_those_beside_it(store):
    tries = (store.append(f"s{n}", notes(n), after=n % 2, durable=True) for n in range(20))
    results = await asyncio.gather(*tries, return_exceptions=True)
    assert [isinstance(result, StoreError) for result in results] == [False, True] * 10
    assert sorted(await listed(store)) == sorted(f"s{n}" for n in range(0, 20, 2))


async def test_a_claim_has_one_holder_and_fences_those_before_it(store):
    (first,) = filter(None, await asyncio.gather(*(store.claim("s") for _ in range(8))))
    await store.append("s", notes("first"), after=0, claim=first)
    await store.append("s", notes("inbox"), after=1)
    await store.release(first)
    second = await store.claim("s")
    assert second.epoch > first.epoch
    await store.release(first)
    assert await store.claim("s") is None
    with pytest.raises(SessionBusy):
        await store.append("s", notes("stale"), after=2, claim=first)
    with pytest.raises(SessionBusy):
        await store.append("s", notes("stale"), after=0, claim=first)
    with pytest.raises(SessionBusy):
        await store.append("another", notes("stray"), after=0, claim=second)
    await store.append("s", notes("second"), after=2, claim=second)
    await store.release(second)
    assert values(await store.read("s")) == ["first", "inbox", "second"]
    assert await listed(store) == ["s"]


async def cancelled_at_once(work):
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0)
    if task.cancel():
        with pytest.raises(asyncio.CancelledError):
            await task
        return None
    return task.result()


async def test_a_cancel_leaves_no_write_in_flight_and_no_claim_held(store):
    for n in range(5):
        await cancelled_at_once(store.append("s", notes(n), after=n, durable=True))
        assert len(await store.read("s")) == n + 1
        claim = await cancelled_at_once(store.claim("s")) or await store.claim("s")
        assert claim
        await cancelled_at_once(store.release(claim))
        await cancelled_at_once(store.read("s"))


async def test_a_deleted_session_is_gone_and_can_begin_again(store):
    await store.append("s", notes("a", "b"), after=0)
    await store.append("kept", notes("c"), after=0)
    assert len(await store.sessions()) == 2
    claim = await store.claim("s")
    await store.delete("s")
    await store.release(claim)
    with pytest.raises(StoreError, match="deleted"):
        await store.append("s", notes("late"), after=2)
    assert (await store.read("s"), await listed(store)) == ([], ["kept"])
    assert [event.seq for event in await store.append("s", notes("new"), after=0)] == [1]


async def test_the_index_is_filtered_and_newest_first(store):
    def started(at, **facts):
        return log.SessionStarted("desk", at=at, **facts)

    hello = log.InputQueued(Message("user", " Where\0 is\nmy order? "), at=11)
    await store.append("a", [started(10, owner="ann"), hello], after=0)
    await store.append("b", [started(20, owner="bob"), asked(21)], after=0)
    await store.append("c", [started(200)], after=0)
    await store.append("child", [started(30, parent="a", owner="ann")], after=0)
    assert await listed(store) == ["c", "b", "a"]
    assert await listed(store, limit=2) == ["c", "b"]
    assert await listed(store, owner="ann") == ["a"]
    assert await listed(store, parent="a") == ["child"]
    assert await listed(store, before=21) == ["a"]
    assert await listed(store, waiting=True) == ["b"]

    await store.append("b", [log.CancelAsked(at=22)], after=2)
    assert await listed(store, waiting=True) == ["b"]
    await store.append("b", [log.TurnEnded("cancelled", at=23)], after=3)
    await store.append("a", [log.InputQueued(Message("user", "Again"), at=300)], after=2)
    assert await listed(store, waiting=True) == []
    assert await listed(store) == ["a", "c", "b"]
    for info in await store.sessions():
        assert info == SessionInfo(id=info.id).after(await store.read(info.id))
    assert (await store.sessions())[0].title == "Where is my order?"


async def test_the_index_keeps_up_with_appends_of_one_event(store):
    def said(text, at):
        return log.InputQueued(Message("user", text), at=at)

    events = [log.SessionStarted("desk", at=1), said(" ", 2), said("Hi", 3), said("More", 4)]
    events += [asked(5), log.CancelAsked(at=6), log.TurnEnded("cancelled", at=7)]
    events += [log.CancelAsked(at=8), log.CancelAsked(at=500)]
    await store.append("other", [log.SessionStarted("desk", at=100)], after=0)
    for after, event in enumerate(events):
        await store.append("s", [event], after=after)
        assert SessionInfo(id="s").after(await store.read("s")) in await store.sessions()
    assert await listed(store) == ["s", "other"]


async def test_children_are_the_sessions_that_its_own_calls_began(store):
    calls = [log.CallStarted(id, "clerk", {}) for id in ("c1", "c2", "c1")]
    for id in ("s", "fork"):
        await store.append(id, [log.SessionStarted("desk"), *calls], after=0)
    await store.append("sub-c1", [log.SessionStarted("clerk", parent="s")], after=0)
    assert [await store.children(id) for id in ("s", "fork", "none")] == [["sub-c1"], [], []]
    await store.delete("sub-c1")
    assert await store.children("s") == []


async def test_a_log_that_has_grown_past_a_given_head_is_not_deleted(store):
    await store.append("s", notes("a", "b"), after=0)
    assert not await store.delete("s", 1)
    assert values(await store.append("s", [], after=0)) == ["a", "b"]
    assert await store.delete("s", 2)
    assert await store.read("s") == []


async def test_odd_ids_stay_inside_the_store_and_distinct(store, tmp_path):
    ids = ["../x", "..", ".", "/x", "a/b", "a\\b", "CON", "con", "nul.txt", "Ann", "ann", "ann "]
    ids += ["ann\n", "é", "e\u0301", "'; --", "%s ?", ".locks", "x" * 511 + "a", "🧵" * 512]
    claims = [await store.claim(id) for id in ids]
    for claim in claims:
        await store.append(claim.session, notes(claim.session), after=0, claim=claim)
        await store.release(claim)
    assert [values(await store.read(id)) for id in ids] == [[id] for id in ids]
    assert sorted(await listed(store)) == sorted(ids)
    made = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "commit"]
    assert {path.parent for path in made} <= {tmp_path / "new" / "store"}
    assert len({path.name.casefold() for path in made}) == len(made)
    assert not {path.name.split(".")[0].upper() for path in made} & {"CON", "NUL"}


async def test_an_id_that_some_store_cannot_keep_is_refused(store):
    for id in ("", "a\0b", "\ud800", "x" * 513):
        with pytest.raises(StoreError, match="cannot be a session's id"):
            await store.append(id, notes(1), after=0)


async def test_a_rate_allows_its_limit_and_says_how_long_to_wait(store):
    waits = await asyncio.gather(*(store.take("ann\0", 3, 600) for _ in range(8)))
    assert waits.count(0) == 3
    assert all(500 < wait <= 600 for wait in waits if wait)
    assert await store.take("bob", 3, 600) == 0
    assert await store.take("nobody", 0, 600) == 600


async def test_a_use_stops_counting_and_a_refusal_never_counts(store):
    assert await store.take("ann", 1, 0.1) == 0
    async with asyncio.timeout(30):
        while await store.take("ann", 1, 0.1):
            await asyncio.sleep(0.01)


async def test_a_store_works_after_it_is_closed_and_keeps_its_claims(store):
    claim = await store.claim("s")
    await store.append("s", notes("a"), after=0)
    await store.aclose()
    await store.aclose()
    assert await store.claim("s") is None
    assert values(await store.append("s", notes("b"), after=0, claim=claim)) == ["a", "b"]
    await store.release(claim)


async def test_a_store_serves_several_loops_at_once_while_one_closes_it(store):
    async def write(name):
        for n in range(20):
            await store.append("s", notes(f"{name}{n}"), after=0)
            if (name, n % 5) == ("a", 0):
                await store.aclose()

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, write(name)) for name in "abcd"))
    assert len(set(values(await store.read("s")))) == 80


async def test_a_loop_that_ends_during_a_call_harms_nobody(store):
    async def leave():
        with suppress(TimeoutError):
            await asyncio.wait_for(store.read("s"), 0.00001)

    await asyncio.to_thread(asyncio.run, leave())
    assert values(await store.append("s", notes("a"), after=0)) == ["a"]


async def test_a_session_is_due_when_its_log_says_so(store):
    async def due_after(*events):
        await store.append("s", events, after=len(await store.read("s")))
        return [info.due for info in await store.due(math.inf)]

    await store.append("child", [log.SessionStarted("a", parent="s"), log.InputQueued()], after=0)
    assert await due_after(log.SessionStarted("a")) == []
    assert await due_after(log.InputScheduled(log.InputQueued(), 500.0)) == [500]
    assert await due_after(log.InputScheduled(log.InputQueued(), 900.0)) == [500]
    assert [len(await store.due(by)) for by in (499, 500)] == [0, 1]
    assert await due_after(log.InputQueued(), log.TurnStarted("i")) == [0]
    assert await due_after(log.TurnPaused(("r",), due=700.0, seen=5)) == [700]
    assert await due_after(log.Signalled("go")) == [0]
    assert await due_after(log.TurnEnded("completed", seen=6)) == [0]  # It missed the signal.
    assert await due_after(log.DueNoted(None, 8)) == []
    assert await due_after(log.CancelAsked()) == [0]
    await store.delete("s")
    assert await store.due(math.inf) == []


async def test_due_times_do_not_depend_on_how_events_are_appended(store):
    chance, info = random.Random(7), SessionInfo(id="s")

    def event(seq):
        due, seen = chance.choice([None, 100.0, 200.0]), seq - chance.choice([1, 1, 2])
        return chance.choice(
            [
                *notes(seq),
                log.InputQueued(Message("user", "Hi")),
                log.TurnStarted("i"),
                log.InputScheduled(log.InputQueued(), chance.uniform(50, 250)),
                log.TurnPaused(("r",), due=due, seen=seen),
                log.TurnEnded("completed", due=due, seen=seen),
                log.DueNoted(due, seen),
            ]
        )

    for _ in range(120):
        events = [event(info.seq + place + 1) for place in range(chance.randint(1, 3))]
        info = info.after(await store.append("s", events, after=info.seq))
        assert [it.due for it in await store.due(math.inf)] == [info.due] * (info.due is not None)


async def test_a_store_has_one_identity_which_is_no_session(store):
    assert len(set(await asyncio.gather(*(store_identity(store) for _ in range(5))))) == 1
    assert await store.sessions() == await store.due(math.inf) == []
