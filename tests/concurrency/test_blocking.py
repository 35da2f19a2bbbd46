"""`run_sync` works on its caller's thread, and keeps what a lasting event loop gives."""

import asyncio
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar
from pathlib import Path

import pytest

from treadle import Agent, Context, LimitReached, ScriptedModel, tool
from treadle.concurrency import blocking, threads
from treadle.testing import tool_call


def calling(function, times=1, **options):
    script = ScriptedModel([tool_call(function) for _ in range(times)], "Done.")
    return Agent(script, tools=[function], **options)


def printed(program, *arguments):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", program, *map(str, arguments)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=root)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_run_does_not_outlive_a_caller_that_a_signal_handler_stops():
    async def slow() -> str:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        await asyncio.Future()

    agent = Agent(ScriptedModel(tool_call(slow)), tools=[slow], store="memory")
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        with pytest.raises(SystemExit):
            agent.run_sync("Go", session="s")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert asyncio.run(agent.session("s").state()).turns[-1].ended.status == "cancelled"


def test_a_hook_that_exits_leaves_later_runs_working():
    leaving = Agent(ScriptedModel("Hi."), instructions=lambda _: sys.exit(4))
    with pytest.raises(SystemExit):
        leaving.run_sync("Go")
    assert Agent(ScriptedModel("Hi.")).run_sync("Go").text == "Hi."


def test_the_callers_context_reaches_a_run_within_a_run():
    tenant, seen = ContextVar("tenant"), []
    inner = Agent(ScriptedModel("Hi."), instructions=lambda _: seen.append(tenant.get()) or "Go.")

    async def ask() -> str:
        return inner.run_sync("Go").text

    tenant.set("acme")
    Agent(ScriptedModel(tool_call(ask), "Done."), tools=[ask]).run_sync("Go")
    assert seen == ["acme"]


def stock(context: Context[sqlite3.Connection]) -> int:
    return context.deps.execute("SELECT 7").fetchone()[0]


async def async_stock(context: Context[sqlite3.Connection]) -> int:
    await asyncio.sleep(0)
    return stock(context)


def stock_rows(context: Context[sqlite3.Connection]):
    yield stock(context)


@pytest.mark.parametrize("function", [stock, async_stock, stock_rows])
def test_calls_take_turns_with_the_callers_connection(function, monkeypatch, tmp_path):
    monkeypatch.setattr(blocking, "QUEUE_SECONDS", 100)
    reading = tool(function, read_only=True, approval=lambda context: stock(context) != 7)
    with closing(sqlite3.connect(":memory:")) as db:
        agent = calling(reading, 3, store=tmp_path / "log.db")
        calls = agent.run_sync("Go", session="s", deps=db).calls
    assert [call.text.strip("[]") for call in calls] == ["7"] * 3


def test_slow_calls_still_run_side_by_side():
    everyone = threading.Barrier(4)

    @tool(read_only=True)
    def meet() -> int:
        return everyone.wait(60)

    assert sorted(call.text for call in calling(meet, 4).run_sync("Go").calls) == [*"0123"]


@pytest.mark.parametrize("limit", ["timeout", "tool_timeout", "max_seconds"])
def test_a_time_limit_frees_the_caller_from_a_tool_that_hangs(limit):
    release, returned = threading.Event(), []

    @tool(timeout=0.05 if limit == "timeout" else None)
    def hang() -> None:
        returned.append(release.wait(60))

    try:
        result = calling(hang, **({} if limit == "timeout" else {limit: 0.3})).run_sync("Go")
        assert result.calls[0].outcome == "unknown"
    except LimitReached:
        assert limit == "max_seconds"
    assert not returned
    release.set()


def test_a_turn_shows_output_and_hears_a_cancel_while_a_tool_has_the_callers_thread():
    async def cancel_on_output(context):
        session = agent.session("s")
        async for event in session.follow():
            context.output("Working")
            if type(event).__name__ == "OutputDelta":
                await session.cancel()
            if type(event).__name__ == "TurnEnded":
                return event.status

    def work(context: Context) -> None:
        ended.append(asyncio.run(cancel_on_output(context)))

    ended, agent = [], calling(work, store="memory")
    assert [agent.run_sync("Go", session="s").status] == ended == ["cancelled"]


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_stops_a_sync_tool_and_leaves_its_outcome_unknown(number, error):
    def pay() -> None:
        signal.raise_signal(number)

    def handler(*_):
        raise error

    agent, before = calling(pay, store="memory"), signal.signal(number, handler)
    try:
        with pytest.raises(error):
            agent.run_sync("Go", session="s")
    finally:
        assert signal.signal(number, before) is handler
    assert asyncio.run(agent.session("s").state()).turns[-1].ended.status == "cancelled"
    assert len(asyncio.run(agent.unsettled())) == 1


def test_what_is_thrown_into_a_sync_tool_stops_its_turn():
    class Killed(BaseException):
        pass

    def pay() -> None:
        raise Killed

    agent = calling(pay, store="memory")
    with pytest.raises(Killed):
        agent.run_sync("Go", session="s")
    assert asyncio.run(agent.session("s").state()).turns[-1].ended.status == "cancelled"


def test_a_second_ctrl_c_leaves_a_run_that_will_not_stop():
    async def stubborn() -> None:
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            calling(stubborn).run_sync("Go")
    finally:
        signal.signal(signal.SIGINT, before)
    assert Agent(ScriptedModel("Hi.")).run_sync("Go").text == "Hi."


def test_callers_in_turn_share_a_loop_that_goes_on_between_them():
    loops, later = [], threading.Event()

    async def note() -> None:
        loops.append(asyncio.get_running_loop())

    calling(note).run_sync("Go")
    with ThreadPoolExecutor(1) as other:
        other.submit(calling(note).run_sync, "Go").result()
    loops[0].call_soon_threadsafe(later.set)
    assert later.wait(60) and loops[0] is loops[1]


def test_many_callers_share_a_bounded_number_of_loops_and_keep_their_threads():
    everyone, loops = threading.Barrier(80), set()

    def where() -> int:
        everyone.wait(60)
        return threading.get_ident()

    def ask(_):
        agent = calling(where, instructions=lambda _: loops.add(asyncio.get_running_loop()) or "Go")
        return agent.run_sync("Go").calls[0].text == str(threading.get_ident())

    with ThreadPoolExecutor(80) as callers:
        assert all(callers.map(ask, range(80)))
    assert len(loops) == blocking.MAX_LOOPS


def test_callers_at_once_start_a_plugin_once():
    starts = []

    async def start():
        starts.append(1)
        await asyncio.sleep(0.2)

    agent = Agent(ScriptedModel(*["Hi."] * 4), plugins=[lambda host: host.on_start(start)])
    with ThreadPoolExecutor(4) as callers:
        assert [result.text for result in callers.map(agent.run_sync, "abcd")] == ["Hi."] * 4
    assert starts == [1]


async def test_spare_threads_leave_after_a_burst_though_work_goes_on(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.5)
    monkeypatch.setattr(threads, "MAX_SPARE", 2)
    pool, everyone = threads.Pool(threads.Worker, 100), threading.Barrier(20)
    burst = (threads.Job(lambda _: everyone.wait(60), False) for _ in range(20))
    await asyncio.gather(*map(pool.run, burst))
    async with asyncio.timeout(60):
        while True:
            light = threads.Job(lambda _: len(pool._threads), False)
            if await pool.run(light) <= 3:
                break
            await asyncio.sleep(0.002)


def test_a_forked_child_leaves_its_parents_connection_working():
    program = """
import os, sys, warnings
from tests.support.server import Server
from treadle import Agent
warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
with Server(default=lambda seen: seen.last) as server:
    agent = Agent(server.model())
    print(agent.run_sync("before").text, flush=True)
    if not (child := os.fork()):
        print(agent.run_sync("child").text, flush=True)
        os._exit(0)
    os.waitpid(child, 0)
    print(agent.run_sync("after").text)
"""
    assert printed(program) == ["before", "child", "after"]


DJANGO = """
import sys
import django
from django.conf import settings
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
)
django.setup()
from django.db import connection, transaction
from treadle import Agent, ScriptedModel
from treadle.testing import tool_call

def uncommitted() -> int:
    return connection.cursor().execute("SELECT n FROM orders").fetchone()[0]

def view(n):
    with transaction.atomic():
        connection.cursor().execute(f"CREATE TABLE orders AS SELECT {n} AS n")
        model = ScriptedModel(tool_call(uncommitted), "Done.")
        agent = Agent(model, tools=[uncommitted], store=sys.argv[1])
        print(agent.run_sync("Go", session=f"s{n}").calls[0].text)
    connection.connection.close()
"""


def test_a_tool_works_inside_its_callers_django_transaction(tmp_path):
    assert printed(DJANGO + "view(41)", tmp_path) == ["41"]


def test_greenlets_run_agents_at_once_and_never_see_each_others_loops(tmp_path):
    patch = "import gevent.monkey; gevent.monkey.patch_all()"
    views = """
gevent.joinall([gevent.spawn(view, n) for n in range(40)], raise_error=True)
import asyncio
print(asyncio.run(asyncio.sleep(0, 40)))
"""
    assert sorted(map(int, printed(patch + DJANGO + views, tmp_path))) == list(range(41))
