"""The test kit on workflows."""

import asyncio
from datetime import timedelta
from typing import Literal

import pytest

from treadle import Agent, ConfigError, ScriptedModel, ToolCall, Workflow, tool
from treadle.testing import crash_test, replay, tool_call


async def test_a_crash_anywhere_in_a_workflow_repeats_and_loses_nothing(world):
    clerk = Agent("m", name="clerk", tools=[world.mail])

    async def later(flow, to: str) -> None:
        await flow.sleep(timedelta(days=7))
        with pytest.raises(TimeoutError):
            await flow.receive("objection", timeout=timedelta(days=1))
        await flow.call(tool(world.pay, approval=True), to=to)

    async def flow(flow, first: str) -> None:
        await asyncio.gather(flow.call(world.pay, to=first), flow.run(clerk, "Tell Ann"))
        if await flow.ask("Hold it?", bool) is False:
            await flow.run(Workflow(later), await flow.receive("signed", str))

    report = await crash_test(
        Workflow(flow),
        [tool_call("mail", to="ann"), "Told."],
        prompt="ann",
        signals={"signed": "bob"},
        approver=lambda request: request.kind == "approval",
        effects=lambda: world.done,
        reset=world.done.clear,
    )
    assert sorted(world.done) == ["ann", "bob", "mail ann"], report


async def test_a_crash_test_answers_what_it_can_and_asks_for_the_rest(world):
    async def flow(flow, kind: str) -> None:
        kinds = {"bool": bool, "maybe": bool | None, "choice": Literal["a", "b"], "int": int}
        await flow.call(world.pay, to=str(await flow.ask("Which?", kinds.get(kind, str))))

    for kind, answer in {"bool": "True", "maybe": "True", "choice": "a", "str": "Done."}.items():
        await crash_test(Workflow(flow), prompt=kind, reset=world.done.clear)
        assert world.done == [answer]
    with pytest.raises(ConfigError, match=r"'Which\?'.*an integer.*approver="):
        await crash_test(Workflow(flow), prompt="int")
    await crash_test(Workflow(flow), prompt="int", approver=lambda _: 7, reset=world.done.clear)
    assert world.done == ["7"]


async def test_a_crash_test_finds_a_repeat_and_names_a_signal_that_it_lacks(world):
    async def flow(flow):
        await flow.retry(2, wait=600).call(tool(world.pay, idempotent=True), to="ann")
        await flow.receive("signed")

    report = await crash_test(Workflow(flow), effects=lambda: world.done, check=False)
    assert [it.split(":")[0] for it in report.problems] == ["Repeated effect"]
    assert "'signed'" in " ".join(report.notes)


@pytest.mark.parametrize("as_tool", [False, True])
async def test_a_replay_shows_changed_steps_outputs_and_agents(deploy, world, as_tool):
    def version(to="ann", ending="", instructions="Be brief."):
        clerk = Agent(ScriptedModel("Fine."), name="clerk", instructions=instructions)

        async def flow(flow, task: str) -> str:
            note = (await flow.run(clerk, await flow.receive("go", str))).output
            await flow.sleep(0)
            return f"{note} {await flow.call(world.pay, to=to)} {flow.random()}{ending}"

        if not as_tool:
            return deploy(flow)
        model = ScriptedModel(ToolCall("c", "flow", {"task": "Pay"}), "Paid.")
        return Agent(model, tools=[deploy(flow)], store="memory")

    session = version().session("s")
    await session.run("Pay")
    await session.signal("go", "Look")
    assert "pay" in (await replay(version(), session)).notes[0]
    changes = {
        '+ pay: {"to": "bob"}': version(to="bob"),
        '!"': version(ending="!"),
        "+ system: Be kind.": version(instructions="Be kind."),
    }
    for line, changed in changes.items():
        [problem] = (await replay(changed, session, check=False)).problems
        assert line in problem
    assert world.done == ["ann"]
