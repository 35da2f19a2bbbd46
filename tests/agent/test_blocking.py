import asyncio
import signal
import sys
import threading
from contextvars import ContextVar

import pytest

from treadle import Agent, ScriptedModel
from treadle.testing import tool_call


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
