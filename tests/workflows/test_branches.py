"""Unchanged code that uses asyncio takes the same path on each replay, and is never stranded."""

import asyncio
import time

import pytest

from treadle import Agent, ConfigError, ScriptedModel, ToolError, tool
from treadle.workflows import replay

ELSEWHERE = {
    "sleep": lambda flow: asyncio.sleep(0.03),
    "thread": lambda flow: asyncio.to_thread(time.sleep, 0.03),
    "agent": lambda flow: flow.run(Agent(ScriptedModel("Done."), name="clerk"), "Look"),
}


@pytest.mark.parametrize("wait", ELSEWHERE.values(), ids=ELSEWHERE)
async def test_a_branch_that_awaits_something_else_reaches_its_next_step(deploy, world, wait):
    async def flow(flow):
        async def slow():
            await wait(flow)
            await flow.call(world.pay, to="ann")

        async def signalled():
            await flow.receive("go")
            await flow.call(world.pay, to="bob")

        await asyncio.gather(signalled(), slow())

    assert ((await deploy(flow).run(session="s")).status, world.done) == ("waiting", ["ann"])
    result = await deploy(flow).session("s").signal("go")
    assert (result.status, world.done) == ("completed", ["ann", "bob"])


async def test_a_timer_that_waiting_would_lose_is_an_error(deploy, monkeypatch):
    async def flow(flow, seconds: float) -> str:
        try:
            return await asyncio.wait_for(flow.receive("go"), seconds)
        except TimeoutError:
            return "late"

    assert (await deploy(flow).run(0.05, session="short")).output == "late"
    monkeypatch.setattr(replay, "_OUTSIDE_SECONDS", 0.05)
    with pytest.raises(ConfigError, match=r"flow\.sleep"):
        await deploy(flow).run(3600, session="long")


@pytest.mark.parametrize("own_task", [False, True])
async def test_a_step_that_was_given_up_on_is_given_up_on_again(deploy, world, own_task):
    async def quote() -> None:
        while not world.done:
            await asyncio.sleep(0.01)

    async def flow(flow):
        try:
            async with asyncio.timeout(0.05):
                await (asyncio.create_task(flow.call(quote)) if own_task else flow.call(quote))
            await flow.call(world.pay, to="ann")
        except TimeoutError:
            await flow.call(world.mail, to="bob")
        await flow.receive("go")

    await deploy(flow).run(session="s")
    assert (await deploy(flow).session("s").signal("go")).status == "completed"
    assert world.done == ["mail bob"]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_signal_that_the_loser_of_a_race_took_is_not_lost(deploy, nested):
    async def inner(flow) -> list[str]:
        heard = []
        while len(heard) < 5:
            tasks = [asyncio.create_task(flow.receive(name, str)) for name in "ab"]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            heard += [task.result() for task in tasks if not task.cancel()]
        return heard

    async def outer(flow) -> list[str]:
        return (await flow.run(deploy(inner, name="inner"))).output

    session = deploy(outer if nested else inner).session("s")
    for word in ("a1", "b1", "b2", "a2"):
        await session.signal(word[0], word)
    await session.run(None)
    heard = (await session.signal("a", "a3")).output
    assert sorted(heard, key=lambda it: it[0]) == ["a1", "a2", "a3", "b1", "b2"]


async def test_a_background_task_that_won_wins_again(deploy, world):
    async def slow() -> None:
        while not paths:
            await asyncio.sleep(0.01)

    async def flow(flow):
        async def background():
            await asyncio.gather(asyncio.gather(flow.call(world.mail, to="ann")))
            paths.append("background")

        task = asyncio.create_task(background())
        await flow.call(slow)
        paths.append("main")
        await task
        await flow.receive("go")

    paths = []
    await deploy(flow).run(session="s")
    await deploy(flow).session("s").signal("go")
    assert paths == ["background", "main"] * 2


@pytest.mark.parametrize("approver", [None, lambda request: True])
async def test_a_task_group_under_a_semaphore_with_approvals_pays_each_once(deploy, approver):
    paid = []

    @tool(approval=True)
    def pay(to: int) -> int:
        paid.append(to)
        return to

    async def flow(flow) -> list[int]:
        room = asyncio.Semaphore(2)

        async def one(to):
            async with room:
                return await flow.call(pay, to=to)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one(to)) for to in range(5)]
        return [task.result() for task in tasks]

    session = deploy(flow).session("s", approver=approver)
    result = await session.run(None)
    while result.pending:
        assert not any(request.replaces for request in result.pending)
        result = await deploy(flow).session("s").approve(result.pending[-1].id)
    assert result.output == sorted(paid) == [0, 1, 2, 3, 4]


async def test_a_failure_in_a_task_group_withdraws_its_other_steps(deploy, world):
    def refuse() -> None:
        raise ToolError("No.")

    async def flow(flow):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(flow.call(tool(world.pay, approval=True), to="ann"))
                group.create_task(flow.sleep(3600))
                group.create_task(flow.call(refuse))
        except* ToolError:
            await flow.call(world.mail, to="ann")
        await flow.receive("go")

    assert [it.kind for it in (await deploy(flow).run(session="s")).waiting_for] == ["signal"]
    assert (await deploy(flow).session("s").signal("go")).status == "completed"
    assert world.done == ["mail ann"]


async def test_a_branch_of_a_task_group_can_restart_the_run(deploy):
    async def flow(flow, left: int) -> str:
        async def again():
            flow.restart(left - 1)

        if left:
            async with asyncio.TaskGroup() as group:
                group.create_task(again())
        return "over"

    assert (await deploy(flow).run(2, session="s")).output == "over"


async def test_awaiting_a_cancelled_task_fails_the_run_and_does_not_cancel_its_caller(deploy):
    async def flow(flow):
        task = asyncio.create_task(flow.sleep(60))
        task.cancel()
        await task

    with pytest.raises(ConfigError, match="cancelled"):
        await deploy(flow).run(session="s")


async def test_questions_side_by_side_in_nested_workflows_each_get_their_own_answer(deploy, world):
    async def inner(flow, who: str) -> list[str]:
        await flow.call(world.pay, to=who)
        return [await flow.ask(f"{who} {n}") for n in (1, 2)]

    async def flow(flow) -> list[list[str]]:
        runs = [flow.run(deploy(inner, name="inner"), who) for who in ("ann", "bob")]
        return [it.output for it in await asyncio.gather(*runs)]

    result = await deploy(flow).run(session="s")
    while result.pending:
        asked = result.pending[-1]
        result = await deploy(flow).session("s").answer(asked.id, asked.arguments["question"])
    assert result.output == [["ann 1", "ann 2"], ["bob 1", "bob 2"]]
    assert sorted(world.done) == ["ann", "bob"]
