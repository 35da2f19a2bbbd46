import asyncio
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from uuid import UUID

import pydantic
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from treadle import (
    NOT_DONE,
    Agent,
    ConfigError,
    Context,
    LimitReached,
    ModelError,
    Principal,
    ScriptedModel,
    ToolCall,
    ToolError,
    tool,
)
from treadle.plugins import Audit, Tracing
from treadle.sessions import export_session, import_session


@dataclass
class Yes:
    why: str


@dataclass
class No:
    why: str


class Account(pydantic.BaseModel):
    number: int = pydantic.Field(alias="accountNumber")
    opened: date
    balance: Decimal
    key: pydantic.SecretStr
    seal: bytes = b"wax"
    tags: set[str] = set()


ACCOUNT = Account(accountNumber=7, opened=date(2020, 2, 29), balance="0.10", key="k", tags={*"abc"})


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Account, ACCOUNT),
        (list[Account], [ACCOUNT]),
        (Yes | No, No("late")),
        (dict[int, date], {1: date(2024, 1, 2)}),
        (bytes, b"\xff\x00"),
        (str, ""),
        (str, "x" * 50_000),
        (str | None, "null"),
        (tuple[int, str], (1, "a")),
    ],
    ids=lambda it: f"{it!r:.20}",
)
async def test_a_result_and_the_output_keep_their_type_across_a_restart(deploy, kind, value):
    calls, seen = [], []

    def look() -> kind:
        calls.append(1)
        return value

    async def flow(flow) -> kind:
        seen.append(await flow.call(look))
        await flow.receive("go")
        return seen[-1]

    await deploy(flow).run(session="s")
    await deploy(flow).session("s").signal("go")
    output = (await deploy(flow).run(session="s")).output
    assert (seen, output, calls) == ([value] * 2, value, [1])


async def test_typed_inputs_and_arguments_arrive_as_they_were_given(deploy):
    def keep(account: Account, note: str) -> bool:
        return account == ACCOUNT and note == "n"

    async def flow(flow, account: Account) -> bool:
        return await flow.call(keep, account, note="n")

    assert (await deploy(flow).run(ACCOUNT)).output is True
    with pytest.raises(ConfigError, match="accountNumber"):
        await deploy(flow).run({"opened": "2020-01-01"}, session="s")


async def test_a_type_that_the_log_cannot_give_back_is_refused_before_the_effect(deploy, world):
    def connect() -> asyncio.Lock:
        world.done.append("connected")

    async def flow(flow):
        await flow.call(connect)

    with pytest.raises(ConfigError, match="Lock"):
        await deploy(flow).run()
    assert world.done == []


async def test_a_session_holds_one_run(deploy, world):
    async def flow(flow, to: str) -> str:
        return await flow.call(world.pay, to=to)

    first, again = [await deploy(flow).run("ann", session="s") for _ in range(2)]
    with pytest.raises(ConfigError, match="another input"):
        await deploy(flow).run("bob", session="s")
    assert (first.output, again.text, world.done) == ("receipt 1", "receipt 1", ["ann"])


async def test_a_step_takes_the_whole_pipeline(deploy, world):
    refund, records, errors = tool(world.pay, name="refund", approval=True), [], []

    async def flow(flow):
        for each in (world.mail, refund, refund):
            try:
                await flow.call(each, to="ann")
            except ToolError as error:
                errors.append(str(error))

    workflow = deploy(flow, plugins=[Audit(records.append)])
    result = await workflow.run(session="s", principal=Principal("ann", ["tool:refund"]))
    result = await workflow.session("s").reject(result.pending[0].id, "Too much.")
    assert (await workflow.pending(), world.done) == (list(result.pending), [])
    assert (await workflow.session("s").approve(result.pending[0].id)).status == "completed"
    assert ["not allowed" in errors[-2], "Too much" in errors[-1], world.done] == [
        True,
        True,
        ["ann"],
    ]
    ends = [it.outcome for it in records if it.outcome not in ("waiting", "started")]
    assert ends == ["denied", "rejected", "ok"]


async def test_a_function_keeps_the_facts_that_the_workflow_lists_it_with(deploy):
    def wire(cents: int) -> None: ...

    async def flow(flow):
        await flow.call(wire, cents=1)

    assert (await deploy(flow, tools=[tool(wire, approval=True)]).run(session="s")).pending


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("found", "output", "tries"), [(Yes("found"), "found", 1), (NOT_DONE, "ran", 2)]
)
async def test_an_unknown_outcome_parks_the_run_until_it_is_resolved(
    deploy, nested, found, output, tries
):
    calls = []

    @tool(redact=["iban"])
    def wire(iban: str, cents: int) -> Yes:
        calls.append(cents)
        if len(calls) == 1:
            raise ConnectionResetError
        return Yes("ran")

    async def inner(flow) -> str:
        return (await flow.call(wire, iban="DE1", cents=5)).why

    async def outer(flow) -> str:
        return (await flow.run(deploy(inner, name="inner"))).output

    function = outer if nested else inner
    result = await deploy(function).run(session="s")
    assert ([it.kind for it in result.waiting_for], result.pending) == (["outcome"], ())
    assert (await deploy(function).session("s").resume()).status == "waiting"
    [call] = await (workflow := deploy(function)).unsettled()
    assert call.arguments == {"iban": "[redacted]", "cents": 5}
    with pytest.raises(ConfigError, match="why"):
        await workflow.session("s").resolve(call.call_id, {"wrong": 1})
    await workflow.session("s").resolve(call.call_id, found)
    assert ((await workflow.session("s").resume()).output, len(calls)) == (output, tries)


async def test_a_failed_run_goes_on_from_its_last_step_once_the_code_is_mended(deploy, world):
    async def flow(flow):
        await flow.call(world.pay, to="ann")
        await flow.call(world.mail, to=addresses["ann"])

    addresses = {}
    with pytest.raises(KeyError):
        await deploy(flow).run(session="s")
    assert (await deploy(flow).wake()).carried_on == []
    addresses["ann"] = "a@b"
    await deploy(flow).session("s").resume()
    assert world.done == ["ann", "mail a@b"]


async def test_retries_have_one_key_and_a_long_pause_holds_no_process(deploy):
    keys = []

    @tool(idempotent=True)
    def charge(context: Context) -> int:
        keys.append(context.idempotency_key)
        if len(keys) % 3:
            raise TimeoutError
        return len(keys)

    async def flow(flow, wait: float) -> int:
        return await flow.retry(3, wait=wait).call(charge)

    assert ((await deploy(flow).run(0.01)).output, len(set(keys))) == (3, 1)
    [timer] = (await deploy(flow).run(60, session="s")).waiting_for
    assert (timer.kind, round(timer.expires_at - timer.asked_at)) == ("timer", 60)


async def test_only_what_is_safe_to_repeat_can_be_retried(deploy, world):
    async def flow(flow):
        await flow.retry(2).call(world.pay, to="ann")

    with pytest.raises(ConfigError, match="idempotent"):
        await deploy(flow).run()


async def test_an_agent_is_a_step_with_a_typed_result_and_its_own_approvals(deploy, world):
    model = ScriptedModel(
        ModelError("Down"), ToolCall("c", "pay", {"to": "ann"}), '{"why": "paid"}'
    )
    clerk = Agent(model, name="clerk", tools=[tool(world.pay, approval=True)], output=Yes)

    async def flow(flow) -> str:
        result = await flow.retry(2, wait=0).run(clerk, "Pay Ann")
        await flow.receive("go")
        return f"{result.output.why} in {len(result.steps)} steps"

    [request] = (await deploy(flow).run(session="s")).pending
    await deploy(flow).session("s").approve(request.id)
    result = await deploy(flow).session("s").signal("go")
    assert (result.output, world.done, len(model.requests)) == ("paid in 2 steps", ["ann"], 3)


async def test_a_workflow_is_an_agents_tool_and_may_sleep_there(deploy, world, tmp_path):
    async def remind(flow, reason: Yes) -> str:
        await flow.sleep(0.2)
        return await flow.call(world.pay, to=reason.why)

    model = ScriptedModel(ToolCall("c", "remind", {"task": {"why": "ann"}}), "Paid.")
    tools = [deploy(remind, name="remind")]
    async with Agent(model, tools=tools, store=tmp_path / "chat.db") as agent:
        assert (await agent.run("Pay later", session="s")).status == "waiting"
        await asyncio.sleep(0.2)
        await agent.wake()
        assert ((await agent.session("s").wait()).text, world.done) == ("Paid.", ["ann"])


async def test_the_clock_and_random_numbers_are_the_same_on_each_replay(deploy):
    seen = []

    async def flow(flow):
        seen.append((flow.now(), flow.random(), flow.random()))
        await flow.receive("go")

    await deploy(flow).run(session="s")
    await deploy(flow).session("s").signal("go")
    now, one, other = seen[0]
    assert (seen[1], one != other, now <= datetime.now(UTC)) == (seen[0], True, True)


async def test_steps_side_by_side_finish_in_the_same_order_on_each_replay(deploy):
    orders, numbers = [], iter(range(1000))

    async def work(n: int) -> None:
        await asyncio.sleep(0.01 * (n * 7 % 5))

    async def ticket() -> int:
        return next(numbers)

    async def flow(flow):
        orders.append(order := [])

        async def branch(n):
            step = flow.call(work, n=n)
            await (asyncio.gather(step) if n % 2 else step)
            order.append((n, await flow.call(ticket), flow.random()))

        await asyncio.gather(*map(branch, range(12)))
        await flow.receive("go")

    await deploy(flow).run(session="s")
    await deploy(flow).session("s").signal("go")
    assert (orders[1], next(numbers)) == (orders[0], 12)
    assert [n for n, *_ in orders[0]] != list(range(12))


async def test_waiting_runs_no_finally_block_for_real(deploy, world):
    async def flow(flow):
        try:
            await flow.receive("go")
        finally:
            await flow.call(world.mail, to="ann")

    await deploy(flow).run(session="s")
    assert world.done == []
    await deploy(flow).session("s").signal("go")
    assert world.done == ["mail ann"]


async def test_code_that_waits_on_something_else_repeats_nothing(deploy, world):
    async def flow(flow):
        await flow.call(world.pay, to="ann")
        await asyncio.sleep(0.05)
        logged.append(len((await session.state()).turn.results))
        await flow.call(world.pay, to="bob")
        await flow.receive("go")

    logged, session = [], deploy(flow).session("s")
    await session.run(None)
    assert (await session.signal("go")).status == "completed"
    assert (world.done, logged[0]) == (["ann", "bob"], 1)


async def test_the_limit_on_steps_is_kept_and_a_restart_counts_afresh(deploy, world):
    async def flow(flow, left: int) -> str:
        for _ in range(3):
            await flow.call(world.pay, to="ann")
        if left:
            flow.restart(left - 1)
        await flow.receive("go")
        return "over"

    with pytest.raises(LimitReached, match="restart"):
        await deploy(flow, max_steps=2).run(0)
    await deploy(flow, max_steps=4).run(2, session="s")
    assert (await deploy(flow, max_steps=4).session("s").signal("go")).output == "over"
    assert len(world.done) == 2 + 9


async def test_a_cancel_withdraws_the_requests_of_an_agent_within(deploy, world):
    model = ScriptedModel(ToolCall("c", "pay", {"to": "ann"}))
    clerk = Agent(model, name="clerk", tools=[tool(world.pay, approval=True)])

    async def flow(flow):
        await flow.run(clerk, "Pay Ann")

    await deploy(flow).run(session="s")
    session = (workflow := deploy(flow)).session("s")
    await session.cancel()
    result = await session.wait()
    assert (result.status, result.calls[0].outcome) == ("cancelled", "not_run")
    assert (await workflow.pending(), await workflow.unsettled()) == ([], [])


@pytest.mark.parametrize("verdict", [Yes("same"), No("same")])
async def test_members_of_a_union_that_look_alike_are_told_apart(deploy, verdict):
    def file(verdict: Yes | No) -> Yes | No:
        return verdict

    async def flow(flow, verdict: Yes | No) -> Yes | No:
        await flow.receive("go")
        return await flow.call(file, verdict)

    await deploy(flow).run(verdict, session="s")
    assert (await deploy(flow).session("s").signal("go")).output == verdict


class Colour(Enum):
    RED = "red"


@dataclass
class Parcel:
    colour: Colour
    lines: list[Account]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (UUID, UUID(int=7)),
        (Decimal, Decimal("0.10")),
        (datetime, datetime(2024, 2, 29, 1, 2, 3, 4, UTC)),
        (timedelta, timedelta(days=1, microseconds=1)),
        (Path, Path("a/b")),
        (bytes, b"\xff\x00"),
        (frozenset[str], frozenset("a")),
        (dict[int, date], {1: date(2024, 1, 2)}),
        (IPv4Address, IPv4Address("192.0.2.1")),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
        (Parcel, Parcel(Colour.RED, [ACCOUNT])),
        (str, '"quoted"'),
        (str | None, "null"),
        (int | str, "7"),
        (float, 0.1),
    ],
    ids=lambda it: f"{it!r:.20}",
)
async def test_a_value_is_the_same_as_an_input_an_argument_and_a_result(deploy, kind, value):
    def echo(given: kind) -> kind:
        return given

    async def inner(flow, given: kind) -> kind:
        return await flow.call(echo, given)

    async def flow(flow) -> kind:
        return (await flow.run(deploy(inner, name="inner"), value)).output

    assert (await deploy(flow).run(session="s")).output == value


async def test_neither_a_fork_nor_an_import_of_a_waiting_run_repeats_a_step(deploy, world):
    async def flow(flow) -> str:
        receipt = await flow.call(world.pay, to="ann")
        await flow.receive("go")
        return receipt

    session = deploy(flow).session("s")
    await session.run(None)
    elsewhere = deploy(flow, store="memory")
    id = await import_session(elsewhere.open_store, await export_session(session.store, "s"))
    assert (await elsewhere.session(id).signal("go")).output == "receipt 1"
    for turns in (None, 0):
        await (await session.fork(turns)).run(None)
    assert world.done == ["ann"]


@pytest.mark.parametrize(
    ("kind", "make", "expected"),
    [(list[int], lambda: map(int, "12"), [1, 2]), (str, lambda: "a\udc80", "a\ufffd")],
)
async def test_a_result_with_no_exact_json_is_read_from_its_text(deploy, kind, make, expected):
    def look() -> kind:
        return make()

    async def flow(flow) -> kind:
        return await flow.call(look)

    assert (await deploy(flow).run()).output == expected


async def test_two_functions_that_only_their_order_would_tell_apart_are_refused(deploy, world):
    def payment(to):
        def pay() -> None:
            world.done.append(to)

        return pay

    async def flow(flow):
        for step in (ann := payment("ann"), tool(ann), payment("bob")):
            await flow.call(step)

    with pytest.raises(ConfigError, match="Pass what differs as an argument"):
        await deploy(flow).run()
    assert world.done == ["ann", "ann"]


async def test_a_tool_of_the_workflows_own_is_called_by_its_name(deploy, world):
    async def flow(flow, name: str) -> str:
        return await flow.call(name, "ann")

    assert (await deploy(flow, tools=[world.pay]).run("pay")).output == "receipt 1"
    with pytest.raises(ConfigError, match="Did you mean 'pay'"):
        await deploy(flow, tools=[world.pay]).run("pai")


async def test_a_step_that_a_replay_could_not_match_is_refused(deploy, world):
    async def binding(flow):
        await flow.call(partial(world.pay, "ann"))

    async def nesting(flow):
        async def outer() -> None:
            await flow.call(world.pay, to="ann")

        await flow.call(outer)

    for function, advice in ((binding, "Give flow.call"), (nesting, "cannot use the flow")):
        with pytest.raises(ConfigError, match=advice):
            await deploy(function).run()
    assert world.done == []


async def test_traces_and_the_audit_trail_show_each_step_once(deploy, world):
    exporter, provider, records = InMemorySpanExporter(), TracerProvider(), []
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    clerk = Agent(ScriptedModel("Fine."), name="clerk")

    async def flow(flow):
        await flow.call(world.pay, to="ann")
        await flow.run(clerk, await flow.ask("What now?"))
        await flow.receive("go")
        await flow.sleep(0)

    plugins = [Tracing(tracer_provider=provider), Audit(records.append)]
    session = deploy(flow, plugins=plugins).session("s")
    [asked] = (await session.run(None)).pending
    await session.decide(asked.id, True, answer="Look", by="eve")
    await session.signal("go")
    steps = ["pay", "ask", "clerk", "receive", "sleep"]
    spans = [it.name for it in exporter.get_finished_spans() if it.parent]
    assert [it for it in spans if "execute_tool" in it] == [f"execute_tool {it}" for it in steps]
    ends = {it.tool: it for it in records if it.outcome == "ok"}
    assert (list(ends), ends["ask"].settled_by) == (steps, "eve")
