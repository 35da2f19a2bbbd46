import asyncio
import time
from dataclasses import dataclass
from datetime import timedelta

import pydantic
import pytest

from treadle import ApprovalClosed, ConfigError, ToolError, delete_idle_sessions


@dataclass
class Signature:
    by: str


async def sign(flow) -> list[str]:
    return [(await flow.receive("signed", Signature)).by for _ in range(2)]


@pytest.mark.parametrize("nested", [False, True])
async def test_an_early_signal_is_kept_and_a_known_id_counts_once(deploy, nested):
    async def outer(flow) -> list[str]:
        return (await flow.run(deploy(sign, name="inner"))).output

    session = deploy(outer if nested else sign).session("s")
    await session.signal("signed", "not a signature")
    await session.signal("signed", Signature("Ada"), id="1")
    assert (await session.run(None)).status == "waiting"
    assert (await session.signal("signed", {"by": "Ada"}, id="1")).status == "waiting"
    for payload, id in (({"by": "Eve"}, "1"), ({"name": "Bo"}, "2")):
        with pytest.raises(ConfigError):
            await session.signal("signed", payload, id=id)
    assert (await session.signal("signed", {"by": "Bo"}, id="2")).output == ["Ada", "Bo"]


async def test_a_wait_times_out_from_its_logged_start_and_a_late_signal_is_for_the_next(deploy):
    async def flow(flow) -> str:
        try:
            return await flow.receive("word", str, timeout=timedelta(seconds=0.2))
        except TimeoutError:
            return "late " + await flow.receive("word", str)

    await deploy(flow).run(session="s")
    await asyncio.sleep(0.25)
    assert (await deploy(flow).session("s").signal("word", "hello")).output == "late hello"


class Even(pydantic.BaseModel):
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def is_even(cls, n):
        assert n % 2 == 0, "must be even"
        return n


async def test_a_question_stays_until_it_has_an_answer_that_fits(deploy):
    async def flow(flow) -> tuple[int, str]:
        return (await flow.ask("How many?", Even)).n, await flow.ask("Why?")

    heard = []
    session = deploy(flow, on_approval=heard.append, approval_ttl=0.01).session("s")
    [asked] = (await session.run(None)).pending
    await asyncio.sleep(0.02)
    with pytest.raises(ConfigError, match="n"):
        await session.answer(asked.id, {"n": "many"})
    with pytest.raises(ApprovalClosed, match="takes an answer"):
        await session.approve(asked.id)
    [again] = (await session.answer(asked.id, {"n": 3})).pending
    assert (again.arguments["question"], "must be even" in again.reason) == ("How many?", True)
    [why] = (await session.answer(again.id, Even(n=4))).pending
    assert ((await session.answer(why.id, "42")).output, len(heard)) == ((4, "42"), 3)


async def test_a_rejected_question_raises(deploy):
    async def flow(flow):
        await flow.ask("May I?", bool)

    session = deploy(flow).session("s")
    [asked] = (await session.run(None)).pending
    with pytest.raises(ToolError, match="Not now"):
        await session.reject(asked.id, "Not now")


async def test_a_sleep_keeps_its_start_and_takes_the_length_in_the_code(deploy, world):
    def sleeping(seconds):
        async def flow(flow):
            await flow.sleep(seconds)
            await flow.call(world.mail, to="ann")

        return deploy(flow)

    [first] = (await sleeping(3600).run(session="s")).waiting_for
    [second] = (await sleeping(7200).session("s").resume()).waiting_for
    assert (first.kind, second.expires_at - first.expires_at) == ("timer", pytest.approx(3600))
    assert await delete_idle_sessions(sleeping(0).open_store, 0) == []
    await sleeping(0).session("s").resume()
    assert world.done == ["mail ann"]


async def test_the_loser_of_a_race_is_withdrawn_and_takes_no_signal(deploy):
    async def flow(flow) -> str:
        tasks = [asyncio.ensure_future(it) for it in (flow.receive("word"), flow.receive("skip"))]
        _, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in losers:
            task.cancel()
        return await flow.receive("word", str)

    session = deploy(flow).session("s")
    await session.run(None)
    assert len((await session.signal("skip")).waiting_for) == 1
    assert (await session.signal("word", "mine")).output == "mine"


async def test_a_timer_ends_while_another_branch_is_busy(deploy, world):
    async def slow() -> None:
        deadline = time.monotonic() + 20
        while not world.done and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def flow(flow):
        async def later():
            await flow.sleep(0.05)
            await flow.call(world.mail, to="ann")

        await asyncio.gather(flow.call(slow), later())

    assert (await deploy(flow).run(session="s")).status == "completed"


async def test_waiting_needs_a_session(deploy):
    with pytest.raises(ConfigError, match="session="):
        await deploy(sign).run()


async def test_overdue_timers_end_in_their_order(deploy):
    def racing(*seconds):
        async def flow(flow) -> int:
            tasks = [asyncio.create_task(flow.sleep(it)) for it in seconds]
            [first], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return tasks.index(first)

        return deploy(flow)

    await racing(7200, 3600).run(session="s")
    assert (await racing(0, 0).session("s").resume()).output == 1
