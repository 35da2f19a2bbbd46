"""Live events from the replica that runs a turn, to followers on others."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest

from tests.support.stores import kinds, notes, separate
from tests.support.waiting import until
from treadle.sessions.follow import follow
from treadle.sessions.stores import open_store
from treadle.sessions.stores.postgres.relay import Relay
from treadle.types import live
from treadle.types.events import CallFinished, PluginEvent
from treadle.types.live import TextDelta
from treadle.types.messages import Image
from treadle.types.reply import Usage

pytestmark = kinds("postgres")


class Writer:
    def __init__(self, store, claim):
        self.store, self.claim = store, claim
        self.channel, self.seq = store.channel("s"), 0

    def emit(self, *events):
        current = self.channel.current
        (self.channel.begin(self.seq) if current is None else current).extend(events)

    async def append(self, value):
        news = await self.store.append("s", notes(value), after=self.seq, claim=self.claim)
        self.seq, self.channel.current = news[-1].seq, None
        self.channel.grew(self.seq)


@pytest.fixture
async def writer(store):
    writer = Writer(store, await store.claim("s"))
    await writer.append("start")
    yield writer
    await store.release(writer.claim)


@asynccontextmanager
async def following(store):
    seen = []

    async def collect():
        async with aclosing(follow(store, "s")) as events:
            async for event in events:
                seen.append(event)

    task = asyncio.create_task(collect())
    try:
        yield seen
    finally:
        task.cancel()
        await asyncio.wait([task])


def text(seen):
    """Deltas as they are, and logged events in brackets."""
    return "".join(f"[{e.data}]" if type(e) is PluginEvent else e.text for e in seen)


async def test_followers_who_join_late_get_the_reply_from_its_start(writer, other, where):
    writer.emit(*map(TextDelta, "one "))
    async with following(other) as first:
        await until(lambda: text(first) == "[start]one ")
        assert len(first) == 2  # The deltas came joined.
        writer.emit(TextDelta("two "))
        async with following(separate(where)) as second, following(other) as third:
            await until(lambda: text(second) == "[start]one two ")
            writer.emit(TextDelta("three"))
            await writer.append("reply")
            writer.emit(TextDelta("four"))
            whole = "[start]one two three[reply]four"
            await until(lambda: text(first) == text(second) == text(third) == whole)


async def test_a_follower_who_comes_back_gets_the_partial_reply_and_no_finished_one(writer, other):
    channel = other.channel("s")
    writer.emit(TextDelta("one"))
    for _ in range(2):
        async with following(other) as seen:
            await until(lambda: text(seen) == "[start]one")
        await until(lambda: not channel.segments)
    await writer.append("reply")
    writer.emit(TextDelta("two"))
    async with following(other) as seen:
        await until(lambda: text(seen) == "[start][reply]two")


async def test_a_follower_who_waits_hears_each_replica_that_takes_the_claim(store, other, where):
    expected = ""
    async with following(other) as seen:
        for name, replica in (("a", store), ("b", other), ("c", separate(where)), ("d", store)):
            writer = Writer(replica, await replica.claim("s"))
            await writer.append(name)
            writer.emit(TextDelta(name * 3))
            writer.channel.grew(writer.seq)
            expected += f"[{name}]{name * 3}"
            await until(lambda: text(seen) == expected)  # noqa: B023
            await replica.release(writer.claim)


async def test_every_kind_and_size_of_event_arrives_as_it_was(writer, other):
    finished = CallFinished("c", "photo", "ok", (Image(bytes(range(256)) * 100),))
    events = [
        live.BlockStart(0, "call", "refund"),
        TextDelta("🧵'\0\\" * 30_000),
        TextDelta("another block", 1),
        live.ReasoningDelta("hm", 1),
        live.ArgumentsDelta("{", 2),
        live.BlockEnd(0),
        live.UsageReported(Usage(input_tokens=3)),
        live.Retrying(1, 0.5, "busy"),
        live.OutputDelta("c", "out"),
        live.OutputDelta("d", "other"),
        live.ChildEvent("c", "child", "t", live.ChildEvent("d", "grandchild", "u", finished)),
    ]
    writer.emit(*events)
    async with following(other) as seen:
        await until(lambda: len(seen) > len(events))
    assert seen[1:] == events


async def test_lost_pieces_and_connections_leave_no_gap(writer, other, postgres, monkeypatch):
    send, sent = Relay.send, iter(range(10**6))

    def lossy(self, database, messages):
        if not (messages and self.held and next(sent) % 3 == 2):
            send(self, database, messages)

    monkeypatch.setattr(Relay, "send", lossy)
    expected = "[start]"
    async with following(other) as seen:
        for n in range(80):
            writer.emit(TextDelta(f"{n} "))
            expected += f"{n} "
            if n == 40:
                await asyncio.to_thread(postgres.restart)
            await asyncio.sleep(0.01)
            assert expected.startswith(text(seen))
        monkeypatch.setattr(Relay, "send", send)
        writer.emit(TextDelta("end"))
        await until(lambda: text(seen) == expected + "end")


async def test_nothing_is_shipped_unless_another_replica_follows(writer, other, monkeypatch):
    send, sent = Relay.send, []

    def noting(self, database, messages):
        sent.extend(type(message).__name__ for _, message in messages)
        send(self, database, messages)

    monkeypatch.setattr(Relay, "send", noting)
    async with following(writer.store):
        with other.channel("s").watch(lambda: None):
            writer.emit(TextDelta("private"))
            await asyncio.sleep(0.3)
            await writer.append("reply")
    assert "Piece" not in sent
    writer.emit(TextDelta("wanted"))
    async with following(other):
        await until(lambda: "Piece" in sent)


async def test_stores_in_one_database_do_not_hear_each_other(writer, other, postgres):
    writer.emit(TextDelta("ours"))
    async with following(open_store(postgres.schema())) as theirs, following(other) as ours:
        await until(lambda: text(ours) == "[start]ours")
        await writer.append("reply")
        await asyncio.sleep(0.2)
    assert theirs == []
