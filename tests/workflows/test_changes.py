"""New code under runs that are waiting."""

import asyncio
from contextlib import suppress
from itertools import count, pairwise
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import Agent, ScriptedModel, ToolCall, ToolError, Workflow, open_store, tool


def program(*steps):
    async def flow(flow) -> list:
        results = [await flow.call(each, to=to) for each, to in steps]
        await flow.receive("go")
        return results

    return flow


async def test_inserted_removed_and_reordered_steps_repeat_nothing(deploy, world):
    pay, mail = world.pay, world.mail
    await deploy(program((pay, "ann"), (pay, "bob"), (pay, "cy"))).run(session="s")
    new = deploy(program((mail, "dee"), (pay, "bob"), (pay, "ann")))
    assert await new.check() == []
    assert (await new.session("s").signal("go")).output == [None, "receipt 2", "receipt 1"]
    assert world.done == ["ann", "bob", "cy", "mail dee"]


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("decision", ["approve", "reject", "keep"])
async def test_a_changed_step_stops_for_a_person(deploy, world, renamed, decision):
    await deploy(program((world.pay, "ann"))).run(session="s")
    step = (tool(world.pay, name="wire"), "ann") if renamed else (world.pay, "Ann")
    new = deploy(program(step))
    [problem] = await new.check()
    [request] = (await new.session("s").signal("go")).pending
    assert (problem.session, problem.message) == ("s", request.reason)
    assert ('pay(to="ann")' in request.reason, request.replaces["arguments"]) == (
        True,
        {"to": "ann"},
    )
    deciding = getattr(new.session("s"), decision)(request.id)
    if decision == "reject":
        with pytest.raises(ToolError, match="rejected"):
            await deciding
    else:
        assert (await deciding).output == ["receipt 1" if decision == "keep" else "receipt 2"]
    assert len(world.done) == 1 + (decision == "approve")


async def test_a_payment_inserted_before_another_pays_each_once(deploy, world):
    await deploy(program((world.pay, "alice"))).run(session="s")
    session = deploy(program((world.pay, "bob"), (world.pay, "alice"))).session("s")
    [request] = (await session.signal("go")).pending
    assert (await session.approve(request.id)).output == ["receipt 2", "receipt 1"]
    assert world.done == ["alice", "bob"]


@pytest.mark.parametrize("first", ["approve", "keep"])
async def test_an_argument_that_is_new_on_each_replay_never_repeats_unasked(deploy, world, first):
    async def flow(flow) -> str:
        receipt = await flow.call(world.pay, to=uuid4().hex)
        await flow.receive("go")
        await flow.receive("go")
        return receipt

    session = deploy(flow).session("s")
    await session.run(None)
    [request] = (await session.signal("go")).pending
    await getattr(session, first)(request.id)
    result = await session.signal("go")
    if first == "approve":
        result = await session.keep(result.pending[0].id)
    assert result.output == f"receipt {len(world.done)}" == f"receipt {1 + (first == 'approve')}"


async def test_keeping_an_unknown_outcome_fails_the_run_until_that_is_resolved(deploy):
    def wire(note: str) -> str:
        raise ConnectionResetError

    async def flow(flow) -> str:
        return await flow.call(wire, note=uuid4().hex)

    session = deploy(flow).session("s")
    [unknown] = (await session.run(None)).waiting_for
    [request] = (await session.resume()).pending
    with pytest.raises(ToolError, match="unknown"):
        await session.keep(request.id)
    await session.resolve(unknown.call_id, "sent")
    assert (await session.resume()).output == "sent"


async def test_keeping_for_all_covers_runs_that_have_not_stopped_yet(deploy, world):
    for session in "abc":
        await deploy(program((world.pay, "ann"))).run(session=session)
    new = deploy(program((world.pay, "ANN")))
    stopped = [(await new.session(session).signal("go")).pending[0] for session in "ab"]
    await new.keep_all(stopped[0])
    assert (sorted((await new.wake()).carried_on), await new.check()) == (["a", "b"], [])
    results = [await new.session(session).signal("go") for session in "abc"]
    assert [it.output for it in results] == [[f"receipt {n}"] for n in (1, 2, 3)]


@pytest.mark.parametrize("pays", [False, True])
async def test_an_agents_turn_is_an_effect_only_if_it_had_one(deploy, world, pays):
    script = [ToolCall("c", "pay", {"to": "ann"})] * pays + ["Done."] * 2
    clerk = Agent(ScriptedModel(*script), name="clerk", tools=[world.pay])

    def asking(prompt):
        async def flow(flow):
            await flow.run(clerk, prompt)
            await flow.receive("go")

        return deploy(flow)

    await asking("See to Ann").run(session="s")
    assert bool((await asking("Deal with Ann").session("s").signal("go")).pending) == pays


async def test_check_looks_into_nested_workflows_names_failures_and_runs_nothing(deploy, world):
    def outer(inner):
        async def flow(flow):
            await flow.run(deploy(inner, name="inner"))

        return deploy(flow)

    async def broken(flow):
        raise KeyError("gone")

    await outer(program((world.pay, "ann"))).run(session="s")
    before = await outer(broken).session("s").events()
    [changed] = await outer(program((world.mail, "bob"), (world.pay, "Ann"))).check()
    [failing] = await outer(broken).check()
    assert (changed.replaces["tool"], "KeyError" in failing.message) == ("pay", True)
    assert (world.done, await outer(broken).session("s").events()) == (["ann"], before)


@st.composite
def edits(draw):
    """A program, and then that program edited a few times. Each group runs side by side."""
    fresh, names = map(str, count()), st.sampled_from(["pay", "mail"])

    def step():
        return next(fresh), draw(names), next(fresh)

    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    versions = [[[step() for _ in range(size)] for size in sizes]]
    for _ in range(draw(st.integers(1, 4))):
        groups = [list(group) for group in versions[-1]]
        place = draw(st.integers(0, max(len(groups) - 1, 0)))
        match draw(st.sampled_from(["change", "insert", "rename", "remove", "reorder", "none"])):
            case "insert":
                groups.insert(place, [step()])
            case "remove":
                del groups[place : place + 1]
            case "reorder":
                groups = draw(st.permutations(groups))
            case "change" if groups:
                groups[place][0] = (*groups[place][0][:2], next(fresh))
            case "rename" if groups:
                label, _, to = groups[place][0]
                groups[place][0] = (label, draw(names), to)
        versions.append(groups)
    return versions


@settings(max_examples=200)
@given(edits(), st.randoms(use_true_random=False))
def test_no_edit_repeats_an_effect_unasked(versions, random):
    """Each step of a program has a label, which no edit changes and the engine never sees."""
    done, got, store = [], {}, open_store("memory")

    async def effect(name, to):
        done.append((name, to))
        receipt = len(done)
        for _ in range(random.randrange(30)):
            await asyncio.sleep(0)
        return receipt

    tools = {
        name: tool(lambda to, name=name: effect(name, to), name=name) for name in ("pay", "mail")
    }

    def session(groups):
        async def flow(flow):
            async def take(label, name, to):
                with suppress(ToolError):
                    got[label] = await flow.call(tools[name], to=to)

            got.clear()
            for group in groups:
                steps = [take(*step) for step in group]
                await (asyncio.gather(*steps) if len(steps) > 1 else steps[0])
            while True:
                await flow.receive("again")

        return Workflow(flow, store=store).session("s")

    async def play():
        await session(versions[0]).run(None)
        decided = {}
        for old, new in pairwise(versions):
            had, before = dict(got), len(done)
            result = await session(new).signal("again")
            assert old != new or (not result.pending and got == had and len(done) == before)
            while result.pending:
                request, how = result.pending[0], random.choice(["approve", "keep", "reject"])
                decided[request.tool, request.arguments["to"]] = how
                result = await getattr(session(new), how)(request.id)
            assert len(done) == len(set(done))
            for label, *step in (step for group in new for step in group):
                step, how = tuple(step), decided.get(tuple(step))
                assert (step in done) == (how in (None, "approve"))
                assert (label in got) == (how != "reject")
                if label in had and step in done[before:]:  # It had its effect, and has another.
                    assert how == "approve"

    asyncio.run(play())
