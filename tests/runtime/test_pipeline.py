import asyncio
import json
import os
from contextlib import nullcontext, suppress
from itertools import count

import pytest

from tests.support.server import PROTOCOLS, Answer, Call
from treadle import (
    NOT_DONE,
    ConfigError,
    Context,
    Forbidden,
    LimitReached,
    OutputDelta,
    Principal,
    RateLimit,
    Source,
    StoreError,
    ToolError,
    ToolReturn,
    TurnEnded,
    delete_session,
    tool,
)
from treadle.plugins import Audit

REFUND = Call("refund", {"order": "1"})


@tool(read_only=True, name="orders.find")
def find(order: str) -> str:
    return f"found {order}"


def outcomes(result):
    return [call.outcome for call in result.calls]


@pytest.mark.parametrize(
    "arguments",
    ['{"n": 3,}', "{'n': 3}", '```json\n{"n": 3}\n```', '"{\\"n\\": 3}"', '{"n": "3"}', ""],
)
async def test_slips_in_arguments_are_repaired(make_agent, arguments):
    def double(n: int = 3) -> int:
        return n * 2

    result = await make_agent(Call("double", arguments), tools=[double]).run("Go")
    assert result.calls[0].text == "6"


async def test_a_call_cut_off_by_the_token_cap_is_never_run(make_agent, server, bank):
    cut = Answer([REFUND, Call("refund", '{"order": "2", "cents": 10')], "length")
    result = await make_agent(cut, tools=[bank.refund()]).run("Go")
    assert (bank.refunds, outcomes(result)) == (["1"], ["ok", "invalid"])
    assert "cut off" in server.requests[1].last


async def test_corrections_name_the_tools_or_the_field_and_are_bounded(make_agent, server, bank):
    script = Call("refnud"), Call("refund", {"cents": 1}), Call("refund", "[1"), Call("x")
    with pytest.raises(LimitReached, match="max_corrections") as raised:
        await make_agent(*script, tools=[bank.refund()]).run("Go")
    told = [call.text for call in raised.value.result.calls]
    assert "'refund'" in told[0]
    assert "order" in told[1]
    assert (bank.refunds, len(server.requests)) == ([], 4)


@pytest.mark.parametrize("orders", ["1", "12"])
async def test_going_in_circles_gets_a_reminder_and_then_stops(make_agent, server, orders):
    steps = count()
    server.default = lambda _: Call("orders_find", {"order": orders[next(steps) % len(orders)]})
    with pytest.raises(LimitReached, match="same arguments"):
        await make_agent(tools=[tool(find, name="orders_find")]).run("Go")
    assert len(server.requests) <= 7
    assert "repeating" in server.requests[-1].user_texts[-1]


async def test_polling_whose_result_changes_is_left_alone(make_agent, server):
    progress = count()
    poll = tool(lambda: next(progress), name="poll")
    assert (await make_agent(*[Call("poll")] * 12, tools=[poll]).run("Go")).text == "Done."
    assert server.requests[-1].user_texts == ["Go"]


@pytest.mark.parametrize("caught", [True, False])
async def test_a_task_group_that_fails_in_a_tool_does_not_cancel_the_run(make_agent, caught):
    async def fail():
        raise KeyError

    async def fan_out() -> None:
        with suppress(ExceptionGroup) if caught else nullcontext():
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())

    result = await make_agent(Call("fan_out"), tools=[fan_out]).run("Go")
    assert (result.text, outcomes(result)) == ("Done.", ["ok" if caught else "unknown"])
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize(
    "error", [KeyError("hunter2"), TimeoutError("hunter2"), asyncio.CancelledError("hunter2")]
)
async def test_the_model_hears_only_the_type_of_an_exception(make_agent, caplog, error):
    @tool(read_only=True)
    async def broken() -> None:
        raise error

    result = await make_agent(Call("broken"), tools=[broken]).run("Go")
    assert result.calls[0].text == f"The tool failed with {type(error).__name__}."
    assert (result.text, outcomes(result)) == ("Done.", ["error"])
    assert "hunter2" in caplog.text


async def test_the_model_hears_a_tool_errors_text(make_agent, server):
    def fussy() -> None:
        raise ToolError("Use a date.")

    await make_agent(Call("fussy"), tools=[fussy]).run("Go")
    assert "Use a date." in server.requests[1].last


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_odd_results_are_saved_and_sent(make_agent, server, protocol):
    values = ["x" * 5_000_000 + "end", None, b"\xff\x00", "\ud83d", "a\0b", {1, 2}, float("nan")]
    odd = tool(lambda n=0: values[n], name="odd")
    calls = [Call("odd", {"n": n}) for n in range(len(values))]
    result = await make_agent(calls, protocol=protocol, tools=[odd]).run("Go\ud83d", session="s")
    await make_agent(protocol=protocol, tools=[odd]).run("Again", session="s")
    sent = server.requests[-1].results
    assert outcomes(result) == ["ok"] * len(values)
    assert all(sent)
    assert len(sent[0]) < 31_000
    assert "end" in sent[0][-10:]
    assert result.calls[0].full_text == values[0]


async def test_a_reused_call_id_confuses_nothing(make_agent, server, bank):
    calls = [Call("refund", {"order": order}, id="same") for order in "123"]
    result = await make_agent(calls[:2], calls[2], tools=[bank.refund()]).run("Go")
    assert len({call.call_id for call in result.calls}) == len(set(bank.keys)) == 3
    assert server.requests[-1].results == ["refunded 1", "refunded 2", "refunded 3"]


@pytest.mark.parametrize(
    ("parallel", "expected"),
    [(False, "a b /b /a c /c d /d e /e"), (True, "a b c d e")],
)
async def test_only_read_only_neighbours_run_side_by_side(make_agent, server, parallel, expected):
    trace, all_in = [], asyncio.Barrier(5 if parallel else 2)

    async def work(name: str) -> str:
        trace.append(name)
        if parallel or name in "ab":
            await all_in.wait()
        trace.append(f"/{name}")
        return name

    tools = [tool(work, name="read", read_only=True), tool(work, name="write")]
    calls = [Call("write" if name in "cd" else "read", {"name": name}) for name in "abcde"]
    await make_agent(calls, tools=tools, parallel_tools=parallel).run("Go")
    assert " ".join(trace).startswith(expected)
    assert server.requests[1].results == [*"abcde"]


async def test_a_tool_shows_live_output_and_gives_sources(make_agent):
    def search(context: Context) -> ToolReturn:
        context.output("looking")
        return ToolReturn("found", [Source("https://example.com", "Example")])

    async with make_agent(Call("search"), tools=[search]).stream("Go") as run:
        assert [event.text async for event in run if isinstance(event, OutputDelta)] == ["looking"]
    assert run.result.sources == [Source("https://example.com", "Example")]


@pytest.mark.parametrize(
    ("scopes", "allowed"),
    [
        ([], []),
        (["tool:refund"], ["refund"]),
        (["tool:ref"], []),
        (["tools:read"], ["orders.find"]),
        (["tools:orders.*"], ["orders.find"]),
        (["tools:order.*"], []),
        (["tools:*"], ["orders.find", "refund"]),
    ],
)
async def test_scopes_hide_and_refuse(make_agent, server, bank, scopes, allowed):
    agent, ann = make_agent(tools=[find, bank.refund()]), Principal("ann", scopes)
    await agent.run("Hi", principal=ann)
    assert len(server.requests[0].tools) == len(allowed)
    assert [tool.name for tool in await agent.available_tools(ann)] == allowed
    for name in ("orders.find", "refund"):
        result = await agent.call(name, {"order": "1"}, principal=ann)
        assert outcomes(result) == ["ok" if name in allowed else "denied"]
    assert bool(bank.refunds) == ("refund" in allowed)


async def test_every_mistake_in_scopes_is_reported_at_once(make_agent, server, bank):
    agent = make_agent(
        tools=[find, bank.refund()], scopes=["tool:gone", "tools:no.*", "tools:read"]
    )
    with pytest.raises(ConfigError) as raised:
        agent.bind(Principal("ann", ["admin"]))
    for named in ("tool:gone", "tools:no.*", "'refund'", "'admin'"):
        assert named in str(raised.value)
    with pytest.raises(ConfigError):
        await agent.run("Hi")
    assert server.requests == []


async def test_a_target_that_is_not_allowed_is_hidden_and_refused(make_agent, server, bank):
    agent = make_agent(REFUND, tools=[bank.refund(target="bash")], allowed_targets=["tool"])
    assert outcomes(await agent.run("Go")) == ["denied"]
    assert server.requests[0].tools == bank.refunds == []


@pytest.mark.parametrize(
    ("verdict", "told"),
    [
        (lambda: False, "policy"),
        (lambda: None, "policy"),
        (lambda: "Too much.", "Too much."),
        (lambda: 1 / 0, "policy"),
    ],
)
async def test_a_policy_denies_unless_it_says_true(make_agent, bank, verdict, told):
    async def policy(principal, tool, arguments):
        return (
            True
            if (principal.id, tool.name, arguments["cents"]) == ("ann", "refund", 100)
            else verdict()
        )

    large = Call("refund", {"order": "2", "cents": "900"})
    agent = make_agent([REFUND, large], tools=[bank.refund()], policies=[policy])
    result = await agent.run("Go", principal=Principal("ann", ["tools:*"]))
    assert (outcomes(result), bank.refunds) == (["ok", "denied"], ["1"])
    assert told in result.calls[1].text


async def test_rate_limits_count_each_principal_across_processes(make_agent, bank):
    async def attempt(who, name="refund"):
        agent = make_agent(
            tools=[find, bank.refund()], rate_limits=[RateLimit(2, 60, "tool:refund")]
        )
        result = await agent.call(name, {"order": who}, principal=Principal(who, ["tools:*"]))
        return result.calls[0].outcome

    assert [await attempt(who) for who in "aaab"] == ["ok", "ok", "rate_limited", "ok"]
    assert await attempt("a", "orders.find") == "ok"


@pytest.mark.parametrize("owner", [Principal("ann"), None])
async def test_a_session_belongs_to_whoever_began_it(make_agent, owner):
    agent = make_agent()
    await agent.run("Secret", session="s", principal=owner)
    bound = agent.bind(Principal("bob", ["tools:*"]))
    theirs = bound.session("s")
    attempts = [theirs.run("Hi"), theirs.send("Hi"), theirs.steer("Hi"), theirs.cancel()]
    attempts += [theirs.events(), theirs.pending(), theirs.fork(), theirs.resume(), theirs.wait()]
    attempts += [theirs.approve("x"), theirs.resolve("x", ""), anext(theirs.follow())]
    for attempt in [*attempts, bound.run("Hi", principal=Principal("ann"))]:
        with pytest.raises(Forbidden):
            await attempt
    assert await bound.sessions() == []


async def test_two_principals_cannot_both_begin_a_session(make_agent):
    sends = [make_agent().session("s", principal=Principal(who)).send(who) for who in "abcd"]
    refused = await asyncio.gather(*sends, return_exceptions=True)
    assert sum(isinstance(outcome, Forbidden) for outcome in refused) == 3


async def test_every_call_is_audited_with_secrets_hidden(make_agent, server, tmp_path):
    @tool(approval=True, redact=["pin"], redact_result=["iban"])
    def pay(to: str, pin: str, api_key: str) -> dict:
        return {"to": to, "iban": "NO93"}

    arguments = {"to": "shop", "pin": "4921", "api_key": "sk-live"}
    path = tmp_path / "audit.jsonl"
    agent = make_agent([Call("pay", arguments), Call("gone")], tools=[pay], plugins=[Audit(path)])
    waiting = await agent.run("Pay", session="s", principal=Principal("ann", ["tool:pay"]))
    await agent.session("s").approve(waiting.pending[0].id, by="manager")
    asked, started, paid, gone = map(json.loads, path.read_text().splitlines())
    assert (asked["outcome"], started["outcome"]) == ("waiting", "started")
    expected = {"principal": "ann", "session": "s", "surface": "agent", "approver": "manager"}
    assert paid.items() >= (expected | {"tool": "pay", "outcome": "ok"}).items()
    assert (paid["arguments"]["to"], gone["outcome"]) == ("shop", "invalid")
    assert "gone" in gone["reason"]
    for view in (path.read_text(), repr(waiting.pending)):
        assert "'4921'" not in view.replace('"', "'")
        assert "sk-live" not in view
    assert "NO93" not in str(server.requests[1].results) + repr(await agent.session("s").events())
    assert os.name != "posix" or path.stat().st_mode & 0o077 == 0


async def test_an_effect_waits_for_its_audit_record_and_keeps_its_approval(
    make_agent, bank, tmp_path
):
    trail = tmp_path / "logs/audit.jsonl"
    trail.parent.mkdir()
    tools = [bank.refund(approval=True, once_per=["order"]), tool(find, name="orders_find")]
    session = make_agent(REFUND, tools=tools, plugins=[Audit(trail)]).session("s")
    [request] = (await session.run("Go")).pending
    trail.parent.rename(tmp_path / "unmounted")
    with pytest.raises(StoreError, match="audit record of refund"):
        await session.approve(request.id, by="boss")
    assert bank.refunds == []
    (tmp_path / "unmounted").rename(trail.parent)
    assert (outcomes(await session.resume()), bank.refunds) == (["ok"], ["1"])
    written = [json.loads(line)["outcome"] for line in trail.read_text().splitlines()]
    assert written == ["waiting", "started", "ok"]


async def test_a_broken_audit_trail_stops_neither_a_read_nor_the_next_message(make_agent, bank):
    def broken(record):
        raise ConnectionError

    script = (Call("orders_find", {"order": "1"}), REFUND)
    session = make_agent(
        *script, tools=[bank.refund(), tool(find, name="orders_find")], plugins=[Audit(broken)]
    ).session("s")
    with pytest.raises(StoreError) as failed:
        await session.run("Go")
    assert outcomes(failed.value.result) == ["ok"]
    assert ((await session.run("Never mind")).text, bank.refunds) == ("Done.", [])


@pytest.mark.parametrize("way", ["approval", "kept", "sub-agent"])
async def test_deleting_a_session_ends_the_audit_trail_of_its_request(make_agent, bank, way):
    records, tools, script = [], [bank.refund(approval=True, on_message="keep")], [REFUND]
    if way == "sub-agent":
        tools = [make_agent(name="clerk", tools=tools)]
        script.insert(0, Call("clerk", {"task": "Refund"}))
    agent = make_agent(*script, tools=tools, plugins=[Audit(records.append)])
    [request] = (await agent.run("Go", session="s")).pending
    if way == "kept":
        await agent.run("Any news?", session="s")
    records.clear()
    await delete_session(agent.open_store, "s", by="ann")
    assert [(it.call_id, it.outcome, it.surface, it.settled_by) for it in records] == [
        (request.call_id, "not_run", "delete", "ann")
    ]


@pytest.mark.parametrize("parallel", [False, True])
async def test_a_side_effect_that_one_reply_asks_for_twice_runs_once(make_agent, bank, parallel):
    twice, look = (
        Call("refund", {"cents": "100", "order": "1"}),
        Call("orders_find", {"order": "1"}),
    )
    reply = [REFUND, look, Call("refund", {"order": "2"}), twice, look]
    agent = make_agent(
        reply, twice, tools=[bank.refund(), tool(find, name="orders_find")], parallel_tools=parallel
    )
    result = await agent.run("Go")
    assert outcomes(result) == ["ok", "ok", "ok", "denied", "ok", "ok"]
    assert "make it again" in result.calls[3].text
    assert bank.refunds == ["1", "2", "1"]


async def test_a_person_is_asked_once_for_a_call_that_one_reply_has_twice(make_agent, bank):
    session = make_agent([REFUND, REFUND], tools=[bank.refund(approval=True)]).session("s")
    [request] = (await session.run("Go")).pending
    assert (outcomes(await session.approve(request.id)), bank.refunds) == (["ok", "denied"], ["1"])


async def test_no_call_runs_if_the_audit_file_cannot_be_written(make_agent, bank, tmp_path):
    agent = make_agent(REFUND, tools=[bank.refund()], plugins=[Audit(tmp_path / "no/audit")])
    with pytest.raises(ConfigError, match="audit file"):
        await agent.run("Go")
    assert bank.refunds == []


async def test_a_tool_that_is_unloaded_while_it_runs_keeps_its_secrets(make_agent):
    @tool(redact=["code"], redact_result=["iban"])
    async def pay(code: str) -> dict:
        await agent.unload(payments)
        return {"iban": "NO93"}

    def payments(host):
        host.tool(pay)

    records = []
    agent = make_agent(
        Call("pay", {"code": "open sesame"}), plugins=[payments, Audit(records.append)]
    )
    assert "NO93" not in (await agent.run("Go")).calls[0].text
    assert "sesame" not in repr(records)


async def test_a_tool_that_appears_later_and_is_not_granted_is_hidden(make_agent, server, bank):
    agent = make_agent(tools=[find], scopes=["tools:read"])
    agent.load(lambda host: host.tool(bank.refund()))
    await agent.run("Hi")
    assert len(server.requests[0].tools) == 1


async def test_an_error_that_quotes_a_secret_is_audited_without_it(make_agent):
    @tool(redact=["code"])
    def unlock(door: str, code: str) -> None:
        raise ToolError(f"{code} does not open {door}.")

    records = []
    agent = make_agent(tools=[unlock], plugins=[Audit(records.append)])
    await agent.call("unlock", {"door": "vault", "code": "sesame"})
    assert records[-1].reason == "... does not open vault."


async def test_a_stranger_learns_nothing_from_a_session_that_begins_or_is_begun_anew(make_agent):
    agent, ann, bob = make_agent(), Principal("ann"), Principal("bob")
    race = (
        agent.run("Secret", session="t", principal=ann),
        agent.session("t", principal=bob).resume(),
    )
    _, stolen = await asyncio.gather(*race, return_exceptions=True)
    assert isinstance(stolen, Forbidden) or not stolen.text

    await agent.run("Hi", session="s", principal=bob)
    events = agent.session("s", principal=bob).follow()
    await anext(event async for event in events if isinstance(event, TurnEnded))
    await delete_session(agent.session("s").store, "s")
    for text in "abc":
        await agent.run(text, session="s", principal=ann)
    with pytest.raises(StoreError, match="deleted"):
        await anext(events)


async def test_an_unusable_signature_is_a_config_error_on_every_surface(make_agent, server):
    def send(to: asyncio.Lock) -> None: ...

    agent = make_agent(tools=[send])
    for attempt in (agent.run("Go"), agent.call("send", {"to": 1})):
        with pytest.raises(ConfigError, match=r"send.*to"):
            await attempt
    assert server.requests == []


async def test_the_trail_says_who_withdrew_or_resolved_a_call_and_what_expired(make_agent, bank):
    records, ann = [], Principal("ann", ["tools:*"])
    options = {
        "tools": [bank.refund(approval=True, timeout=0.05)],
        "plugins": [Audit(records.append)],
    }
    session = make_agent(**options).session("s", principal=ann)
    await session.call("refund", {"order": "1"})
    await session.run("Forget it")
    await make_agent(approval_ttl=0.01, **options).call("refund", {"order": "2"}, session="s")
    await asyncio.sleep(0.02)
    [request] = (await session.call("refund", {"order": "3"})).pending
    bank.open.clear()
    await session.approve(request.id, by="boss")
    await session.resolve(request.call_id, NOT_DONE, by="ops")
    ends = [it for it in records if it.outcome not in ("waiting", "started")]
    assert [(it.arguments["order"], it.outcome, it.settled_by) for it in ends] == [
        ("1", "not_run", "ann"),
        ("2", "expired", None),
        ("3", "unknown", None),
        ("3", "not_run", "ops"),
    ]
