"""The stores that outlive a process, and that several can use at once."""

import asyncio
import gc
import os
import signal
import threading
import time
import tracemalloc
from contextlib import ExitStack

import pytest

from tests.support.stores import heard, kinds, notes, output, process, separate, tell, values
from tests.support.waiting import until
from treadle.concurrency import threads
from treadle.errors import StoreError
from treadle.types.events import Reminded

pytestmark = kinds("jsonl", "sqlite", "postgres")


def open_files():
    return len(os.listdir("/dev/fd"))


def store_threads():
    return {thread for thread in threading.enumerate() if thread.name == "treadle-store"}


async def test_an_event_that_cannot_be_saved_or_read_back_writes_nothing(store):
    await store.append("s", notes("kept"), after=0)
    for bad in (*notes(object(), "\ud800"), Reminded(None, "wrong type")):
        with pytest.raises(StoreError, match="nothing was written"):
            await store.append("s", [*notes("good"), bad], after=1)
    assert values(await store.append("s", notes("next"), after=0)) == ["kept", "next"]


async def test_a_claim_keeps_another_store_object_out(store, other):
    claim = await store.claim("s")
    assert await other.claim("s") is None
    await store.release(claim)
    await other.release(await other.claim("s"))


async def test_a_watcher_hears_of_appends_and_deletions_from_elsewhere(store, other):
    channel, heads = store.channel("s"), []
    for head in (1, 2):  # The second time, watching has stopped and starts again.
        with channel.watch(lambda: heads.append(channel.head)):
            await store.aclose()
            await other.append("s", notes(head), after=head - 1)
            await until(lambda head=head: head in heads)
        await asyncio.sleep(0.15)
    with channel.watch(lambda: heads.append(channel.head)):
        await other.delete("s")
        await other.append("s", notes("anew"), after=0)
        await until(lambda: heads[-1] == 1)


async def test_processes_that_start_together_share_a_new_store_and_its_rates(store, where):
    body = """
        print("ready"), input()
        for n in range(15):
            await store.append("s", notes(f"{os.getpid()} {n}"), after=0, durable=n % 5 == 0)
        print([await store.take("key", 10, 600) for _ in range(6)].count(0))
    """
    with ExitStack() as stack:
        children = [stack.enter_context(process(where, body)) for _ in range(4)]
        assert [heard(child) for child in children] == ["ready"] * 4
        for child in children:
            tell(child)
        assert sum(int(output(child)) for child in children) == 10
    events = await store.read("s")
    assert [event.seq for event in events] == list(range(1, 61))
    assert len(set(values(events))) == 60


async def test_many_store_objects_open_a_new_store_at_once(where):
    stores = [separate(where) for _ in range(12)]
    await asyncio.gather(*(store.append("s", notes(1), after=0) for store in stores))
    assert len(await stores[0].read("s")) == 12
    await asyncio.gather(*(store.aclose() for store in stores))


async def test_a_kill_loses_no_acknowledged_append_and_halves_none(store, where):
    body = """
        after = len(await store.read("s"))
        for _ in range(2000):
            await store.append("s", notes(*["x" * 20_000] * 3), after=after)
            print(after := after + 3)
    """
    for delay in (0.002, 0.011):
        with process(where, body) as child:
            said = heard(child)
            time.sleep(delay)
            child.send_signal(signal.SIGKILL)
            acknowledged = int([said, *child.stdout.read().split()][-1])
        assert len(await store.read("s")) in (acknowledged, acknowledged + 3)


async def test_a_forked_child_uses_the_store_and_leaves_its_parent_s_claim(store, where):
    body = """
        claim = await store.claim("s")
        await store.append("s", notes("parent"), after=0, claim=claim)

        async def in_child():
            await store.release(claim)
            await store.append("s", notes("child", await store.claim("s")), after=1)

        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
        child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(in_child()))
        with store.channel("s").watch(lambda: None):
            child.start(), child.join()
            while store.channel("s").head < 3:
                await asyncio.sleep(0.01)
        await store.append("s", notes("again"), after=3, claim=claim, durable=True)
    """
    with process(where, body) as child:
        output(child)
    assert values(await store.read("s")) == ["parent", "child", None, "again"]


async def test_stores_that_are_dropped_unclosed_leave_no_threads_or_files(store, where):
    await store.read("s")
    gc.collect()
    before, files = store_threads(), open_files()
    for n in range(15):
        dropped = separate(where)
        with dropped.channel("s").watch(lambda: None):
            await dropped.claim(f"s{n}")
            await dropped.append("s", notes(n), after=n)
    del dropped
    gc.collect()
    await store.aclose()  # SQLite puts off closing a file while another connection has it.
    await until(lambda: store_threads() <= before and open_files() <= files)


async def test_an_idle_store_lets_go_of_its_threads_and_wakes_again(store, monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.02)
    before = store_threads()
    for n in range(3):
        with store.channel("s").watch(lambda: None):
            await store.append("s", notes(n), after=n)
        await until(lambda: store_threads() <= before)
    assert values(await store.read("s")) == [0, 1, 2]


async def test_sessions_come_and_go_in_flat_memory_and_files(store):
    async def visit(names):
        for name in names:
            claim = await store.claim(f"s{name}")
            with store.channel(claim.session).watch(lambda: None):
                await store.append(claim.session, notes(name), after=0, claim=claim, durable=True)
            await store.release(claim)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], open_files()

    await visit(range(100))
    tracemalloc.start()
    try:
        (memory, files), (memory_later, files_later) = [
            await visit(range(start, start + 200)) for start in (100, 300)
        ]
    finally:
        tracemalloc.stop()
    assert files_later <= files + 3
    assert memory_later - memory < 200 * 100
