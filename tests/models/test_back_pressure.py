"""Requests that share an endpoint wait in one line, and a model's retry policy can be set."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models.conversations import ask
from tests.support.server import Fail, Server
from tests.support.waiting import until
from treadle import Agent, ConfigError, Message, ModelError, Retrying

BUSY = Fail(429, "Rate limit reached.", headers={})


class Capacity:
    """A step that serves this many requests at once, and refuses the rest."""

    def __init__(self, most):
        self.most, self.busy, self.peak, self.served = most, 0, 0, []

    async def __call__(self, seen):
        if self.busy >= self.most:
            return BUSY
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        await asyncio.sleep(0.05)
        self.busy -= 1
        self.served.append(seen.last)
        return "Hi"


def numbered(count):
    return [ask(Message("user", str(number))) for number in range(count)]


async def test_models_that_share_an_endpoint_slow_down_together():
    async with Server(default=Capacity(10)) as server:
        await asyncio.gather(*(server.model().complete(each) for each in numbered(150)))
    assert len(server.requests) - 150 < 140 * 1.3  # The first burst is 150, and 140 are left.


async def test_the_line_is_fair_and_a_cancelled_request_gives_up_its_place():
    async with Server(default=(step := Capacity(9))) as server:
        model = server.model(max_concurrency=1)
        tasks = [asyncio.create_task(model.complete(each)) for each in numbered(6)]
        await asyncio.sleep(0)
        tasks[3].cancel()
        await asyncio.wait(tasks)
    assert (step.served, step.peak) == (["0", "1", "2", "4", "5"], 1)


def test_max_concurrency_holds_across_threads():
    with Server(default=(step := Capacity(99))) as server, ThreadPoolExecutor(8) as threads:
        agent = Agent(server.model(max_concurrency=2))
        assert {result.text for result in threads.map(agent.run_sync, "abcdefgh")} == {"Hi"}
    assert step.peak <= 2


async def test_a_short_spell_of_refusals_uses_up_no_retries():
    async with Server(*[BUSY] * 12, default="Hi") as server:
        model = server.model(max_retries=1, retry_delay=0.001, max_retry_delay=0.01)
        assert (await model.complete(ask())).text == "Hi"


async def test_a_spell_that_lasts_fails_the_whole_line():
    async with Server(default=BUSY) as server:
        model = server.model(rate_limit_wait=0.1, max_retry_delay=0.01)
        failed = await asyncio.gather(*map(model.complete, numbered(30)), return_exceptions=True)
    assert {error.status for error in failed} == {429}


async def test_a_refused_request_does_not_wait_for_the_end_of_a_long_reply(monkeypatch):
    monkeypatch.setattr("treadle.models.throttle.PROBE_SECONDS", 0.02)
    async with Server(lambda _: asyncio.Event().wait(), BUSY, "Hi") as server:
        long = asyncio.create_task(server.model().complete(ask()))
        await until(lambda: server.requests)
        assert (await server.model().complete(ask())).text == "Hi"
        long.cancel()
        await asyncio.wait([long])


async def test_a_model_with_a_fallback_does_not_wait_out_a_spell():
    async with Server(default=BUSY) as busy, Server("Hi") as spare:
        model = busy.model(fallbacks=[spare.model()], retry_delay=0)
        assert (await model.complete(ask())).text == "Hi"
    assert len(busy.requests) == 4


async def test_the_retry_policy_says_what_is_retried_and_after_how_long():
    events = []
    async with Server(*[Fail(403, headers={})] * 3, Fail(500)) as server:
        policy = {"retry_delay": 0.01, "max_retry_delay": 0.02, "max_retries": 9}
        model = server.model(retry_if=lambda error: error.status == 403, **policy)
        with pytest.raises(ModelError, match="HTTP 500"):
            await model.complete(ask(), events.append)
        with pytest.raises(ConfigError, match="max_concurrency"):
            server.model(max_concurrency=0)
    first, *later = [event.delay for event in events if type(event) is Retrying]
    assert 0.005 <= first <= 0.01 <= min(later) <= max(later) <= 0.02 and len(later) == 2


BURST = """
import asyncio, resource, sys
from treadle import Agent, Model

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

async def main(url, store):
    model = Model("m", base_url=url, max_retries=0)
    inner = Agent(model, store=store)

    async def instructions(context):  # A turn that waits for another must not wait in line.
        return (await inner.run("Hi", session=f"inner {context.session}")).text

    async with inner, Agent(model, instructions=instructions, store=store) as outer:
        await asyncio.gather(*(outer.run("Hi", session=f"s{n}") for n in range(200)))
    async with Agent(model) as unstored:
        await asyncio.gather(*(unstored.run("Hi") for _ in range(200)))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit to lower.")
@pytest.mark.parametrize("store", ["s.db", "logs/"])
def test_more_runs_than_open_files_queue_and_finish(store, tmp_path):
    with Server(default=Capacity(999)) as server:
        command = [sys.executable, "-c", BURST, server.url, f"{tmp_path}/{store}"]
        subprocess.run(command, check=True, timeout=200)
    assert len(server.requests) == 600
