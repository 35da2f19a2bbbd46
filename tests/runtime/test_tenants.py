import pytest

from tests.support.server import Call
from treadle import (
    Agent,
    Budget,
    ConfigError,
    LimitReached,
    Message,
    Model,
    PartialOutput,
    Pricing,
    Principal,
    Reply,
    ScriptedModel,
    Text,
    ToolCall,
    Usage,
    erase,
)
from treadle.plugins import Files, Workspace

ANN, BOB, CY = (
    Principal(name, ["tools:*"], {"tenant": tenant})
    for name, tenant in (("ann", "x"), ("bob", "x"), ("cy", "y"))
)


def dollars(*parts):
    """A model whose every reply costs a dollar."""
    replies = [
        Reply((Text(it) if isinstance(it, str) else it,), Usage(1_000_000, 0)) for it in parts
    ]
    return Model(ScriptedModel(*replies), pricing=Pricing(1, 1))


@pytest.mark.parametrize(
    ("key", "refused"), [(None, []), (lambda who: who.claims["tenant"], ["bob"])]
)
async def test_a_budget_holds_across_processes_and_covers_sub_agents(make_agent, key, refused):
    def make(*script):
        clerk = Agent(dollars("Did."), name="clerk")
        return make_agent(model=dollars(*script), tools=[clerk], budgets=[Budget(3, key=key)])

    await make(ToolCall("c", "clerk", {"task": "Do"}), "Done.").run("Go", principal=ANN)
    stopped = []
    for user in (ANN, BOB, CY):
        try:
            await make("Hi.").run("Go", principal=user, session=user.id)
        except LimitReached:
            stopped.append(user.id)
    assert stopped == ["ann", *refused]


async def test_an_agent_that_a_tool_runs_also_pays_from_its_own_budget():
    inner = Agent(dollars("a", "b"), name="inner", budgets=[Budget(1)])

    async def extract() -> str:
        return (await inner.run("Go", principal=BOB)).text

    script = dollars(ToolCall("c", "extract", {}), "Done.")
    await Agent(script, tools=[extract], budgets=[Budget(9)]).run("Go", principal=ANN)
    with pytest.raises(LimitReached, match="budget"):
        await inner.run("Go", principal=BOB)


async def test_a_budget_needs_a_price():
    with pytest.raises(ConfigError, match="price"):
        await Agent(ScriptedModel("Hi."), budgets=[Budget(1)]).run("Go")


@pytest.mark.parametrize("sync", [False, True])
async def test_an_agent_run_inside_a_tool_counts_in_its_callers_cost_and_limits(sync):
    inner, texts = Agent(dollars(*"abcde"), name="inner"), []

    async def extract() -> None:
        for _ in range(5):
            texts.append((await inner.run("Go")).text)

    def extract_sync() -> None:
        for _ in range(5):
            texts.append(inner.run_sync("Go").text)

    work = extract_sync if sync else extract
    agent = Agent(dollars(ToolCall("c", work.__name__, {}), "Done."), tools=[work], max_cost=3)
    with pytest.raises(LimitReached) as stopped:
        await agent.run("Go")
    assert (texts, stopped.value.result.cost) == (["a", "b"], 3)


async def test_requests_and_unsettled_calls_can_be_listed_for_one_tenant(make_agent, bank):
    bank.open.clear()
    agent = make_agent(tools=[bank.refund(timeout=0.01)])
    for user in (ANN, BOB, CY):
        for _ in range(2):
            await agent.call("refund", {"order": "1"}, session=user.id, principal=user)
    for listing in (agent.pending, agent.unsettled):
        assert [it.principal for it in await listing(claims={"tenant": "x"})] == ["ann", "bob"]


async def test_erase_removes_sessions_sub_agents_and_workspaces(make_agent, tmp_path):
    (tmp_path / "seed").mkdir()
    workspace = Workspace(tmp_path / "seed", per="principal", home=tmp_path / "homes")
    agent = make_agent(tools=[make_agent(name="clerk")], plugins=[Files(workspace)])
    for user in (ANN, BOB):
        secret = f"{user.id}-private"
        write = Call("write_file", {"path": "note.txt", "content": secret})
        make_agent(write, Call("clerk", {"task": secret}), "Did.", "Done.")
        await agent.run(secret, session=user.id, principal=user)
    assert await erase(agent.open_store, "ann") == ["ann"]
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (b"ann-private" in kept, b"bob-private" in kept) == (False, True)
    assert len(list((tmp_path / "homes").rglob("note.txt"))) == 1


async def test_seeded_history_is_sent_and_runs_nothing(make_agent, server, bank):
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "refund", "arguments": '{"order": "1"}'},
    }
    history = [
        {"role": "system", "content": "An old prompt."},
        {"role": "user", "content": "Refund 1"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Refunded."},
        Message("assistant", "It is done."),
    ]
    await make_agent().session("s").seed(history)
    await make_agent(tools=[bank.refund()], protocol="anthropic").run("Thanks", session="s")
    [request] = server.requests
    assert (request.user_texts, request.results) == (["Refund 1", "Thanks"], ["Refunded."])
    assert (bank.refunds, "old prompt" in repr(request.body)) == ([], False)


async def test_a_typed_output_is_streamed_as_it_grows():
    agent = Agent(ScriptedModel(['{"value": ["te', 'a", "ri', 'ce"]}']), output=list[str])
    async with agent.stream("Go") as run:
        seen = [event.output async for event in run if isinstance(event, PartialOutput)]
    assert seen == [["te"], ["tea", "ri"], ["tea", "rice"]]
