"""A named effect happens once in a store, unless a person approves a second."""

import asyncio

import pytest

from treadle import (
    NOT_DONE,
    ConfigError,
    Principal,
    ToolError,
    delete_idle_sessions,
    delete_session,
    export_session,
    import_session,
    tool,
)


def refund(agent, session, order="A-17", cents=100, **options):
    return agent.call("refund", {"order": order, "cents": cents}, session=session, **options)


@pytest.fixture(params=["sessions.db", "sessions/"])
def desk(request, make_agent, bank, tmp_path):
    def make(**facts):
        tools = [bank.refund(**{"once_per": ["order"]} | facts)]
        return make_agent(tools=tools, store=f"{tmp_path}/{request.param}")

    return make


async def test_a_second_call_waits_in_any_session_even_once_the_first_is_deleted(desk, bank):
    agent = desk()
    await refund(agent, "first")
    store = agent.session("first").store
    await delete_session(store, "first")
    assert (await delete_idle_sessions(store, 0), await agent.sessions()) == ([], [])
    [request] = (await refund(desk(), "second", cents=5)).pending
    assert (await refund(agent, None)).calls[0].outcome == "denied"
    assert (await refund(agent, "other", order="B-2")).calls[0].outcome == "ok"
    await agent.session("second").approve(request.id)
    assert bank.refunds == ["A-17", "B-2", "A-17"]


async def test_the_record_holds_no_argument(desk, tmp_path):
    agent = desk()
    await refund(agent, None, order="a-private-number")
    await agent.aclose()
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b"once-" in data for data in files)
    assert not any(b"a-private-number" in data for data in files)


async def test_of_many_at_once_one_runs(desk, bank):
    results = await asyncio.gather(*(refund(desk(), f"s{n}", cents=n) for n in range(8)))
    assert sorted(result.status for result in results) == ["completed"] + ["waiting"] * 7
    assert bank.refunds == ["A-17"]


async def test_an_approval_does_not_cover_an_effect_that_came_after_it_was_asked(desk, bank):
    agent = desk(approval=True)
    asked = [(await refund(agent, session)).pending[0] for session in "abc"]
    first, second, third = [await agent.session(it.session).approve(it.id) for it in asked]
    assert (first.status, bank.refunds) == ("completed", ["A-17"])
    await agent.session("b").approve(second.pending[0].id)
    assert (await agent.session("c").approve(third.pending[0].id)).status == "waiting"
    assert bank.refunds == ["A-17"] * 2


async def test_only_the_named_arguments_decide_and_not_done_frees_them(desk, bank):
    bank.open.clear()
    agent = desk(timeout=0.05)
    [lost] = (await refund(agent, "s")).calls
    bank.open.set()
    assert (await refund(agent, "s", order="B-2")).status == "completed"
    assert (await refund(agent, "t", cents=7)).status == "waiting"
    await agent.session("s").resolve(lost.call_id, NOT_DONE)
    assert (await refund(agent, "u")).calls[0].outcome == "ok"


async def test_an_idempotent_retry_is_the_same_attempt(desk, bank):
    bank.open.clear()
    agent = desk(timeout=0.05, idempotent=True)
    await refund(agent, "s")
    bank.open.set()
    assert (await refund(agent, "s")).calls[0].outcome == "ok"
    assert (await refund(agent, "s")).status == "waiting"
    assert len(set(bank.keys)) == 1


async def test_a_tool_error_and_a_rejection_free_it_but_a_mistake_does_not(make_agent):
    @tool(once_per=["order"], approval=lambda cents: cents > 1000)
    def refund(order: str, cents: int) -> None:
        if cents < 0:
            raise ToolError("That is no amount.")
        raise KeyError(order)

    session = make_agent(tools=[refund]).session("s")
    await session.call("refund", {"order": "1", "cents": -1})
    waiting = await session.call("refund", {"order": "1", "cents": 5000})
    await session.reject(waiting.pending[0].id)
    assert (await session.call("refund", {"order": "1", "cents": 5})).calls[0].outcome == "unknown"
    assert (await session.call("refund", {"order": "1", "cents": 6})).status == "waiting"


async def test_a_function_can_add_the_tenant(desk):
    agent = desk(once_per=lambda order, ctx: (ctx.principal.claims["shop"], order))
    users = [Principal(f"u{n}", ["tools:*"], {"shop": shop}) for n, shop in enumerate("xyx")]
    statuses = [(await refund(agent, user.id, principal=user)).status for user in users]
    assert statuses == ["completed", "completed", "waiting"]
    assert (await refund(agent, "nobody")).calls[0].outcome == "denied"


async def test_an_imported_session_brings_its_effects_along(desk, make_agent, bank, tmp_path):
    await refund(old := desk(), "s")
    new = make_agent(tools=[bank.refund(once_per=["order"])], store=tmp_path / "new.db")
    await import_session(new.session("s").store, await export_session(old.session("s").store, "s"))
    assert (await refund(new, "t")).status == "waiting"


@pytest.mark.parametrize("once_per", [["ordre"], "order", []])
async def test_a_mistake_in_the_names_shows_before_anything_runs(make_agent, bank, once_per):
    with pytest.raises(ConfigError, match="once_per"):
        await make_agent(tools=[bank.refund(once_per=once_per)]).run("Go")
