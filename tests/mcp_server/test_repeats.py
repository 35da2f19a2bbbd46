import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from tests.support.mcp_serving import connected, served
from treadle import Agent, ConfigError, Forbidden, Principal, tool
from treadle.mcp_server import mcp_app


@pytest.fixture
def bank(tmp_path):
    bank = SimpleNamespace(paid=[], started=asyncio.Event(), go=asyncio.Event())
    bank.users = {name: Principal(name, ["tools:*"]) for name in ("alice", "bob")}

    async def pay(cents: int, currency: str = "EUR"):
        bank.paid.append(cents)
        return {"receipt": len(bank.paid)}

    async def slow():
        bank.started.set()
        await bank.go.wait()
        return await pay(1)

    async def stuck():
        if (await pay(1))["receipt"] == 1:
            await asyncio.Event().wait()

    @asynccontextmanager
    async def serve(**options):
        tools = [tool(pay, approval=True), tool(pay, name="tip"), slow, tool(stuck, timeout=0.05)]
        async with (
            Agent(tools=tools, store=tmp_path / "bank.db") as bank.agent,
            served(mcp_app(bank.agent, bank.users.get, **options)) as bank.url,
            connected(bank.url, "alice") as client,
        ):
            yield client

    async def decide(approved=True):
        [request] = await bank.agent.pending()
        await bank.agent.session(request.session).decide(request.id, approved, by="boss")

    bank.serve, bank.decide = serve, decide
    return bank


def outcome(result):
    return result.meta["treadle/outcome"]


async def test_a_call_waits_under_one_id_and_runs_once_after_approval_across_a_restart(bank):
    async with bank.serve() as client:
        spellings = [{"cents": 5}, {"cents": "5"}, {"currency": "EUR", "cents": 5}] * 4
        waiting = await asyncio.gather(*(client.call_tool("pay", it) for it in spellings))
        [request] = await bank.agent.pending()
        assert {(outcome(it), it.structured_content["id"]) for it in waiting} == {
            ("pending", request.id)
        }
    async with bank.serve() as client:
        await bank.decide()
        assert not bank.paid
        done = await asyncio.gather(*(client.call_tool("pay", it) for it in spellings))
        again = await client.call_tool("pay", {"cents": 5})
        assert [it.structured_content for it in (*done, again)] == [{"receipt": 1}] * 13
        assert again.meta["treadle/replayed"]
        assert outcome(await client.call_tool("pay", {"cents": 6})) == "pending"
    assert bank.paid == [5]


async def test_the_caller_hears_the_result_once_however_late_and_later_must_ask_anew(bank):
    async with bank.serve(replay_seconds=0) as client:
        await client.call_tool("pay", {"cents": 5})
        [request] = await bank.agent.pending()
        await bank.agent.session(request.session).approve(request.id, by="boss")
        assert (await client.call_tool("pay", {"cents": 5})).structured_content == {"receipt": 1}
        anew = await client.call_tool("pay", {"cents": 5})
    assert outcome(anew) == "pending"
    assert anew.structured_content["id"] != request.id
    assert bank.paid == [5]


async def test_repeating_a_rejected_call_does_not_ask_again_at_once(bank):
    async with bank.serve() as client:
        await client.call_tool("pay", {"cents": 5})
        await bank.decide(False)
        for _ in range(2):
            assert outcome(await client.call_tool("pay", {"cents": 5})) == "rejected"
        assert not await bank.agent.pending()


async def test_an_approval_is_of_no_use_to_another_user_or_after_the_scope_is_gone(bank):
    async with bank.serve() as client, connected(bank.url, "bob") as bob:
        await client.call_tool("pay", {"cents": 5})
        await bank.decide()
        assert outcome(await bob.call_tool("pay", {"cents": 5})) == "pending"
        bank.users["alice"] = Principal("alice", ["tools:read"])
        assert outcome(await client.call_tool("pay", {"cents": 5})) == "denied"
    assert not bank.paid


async def test_callers_cannot_approve_their_own_call_by_any_handle(bank):
    async with bank.serve() as client:
        await client.call_tool("pay", {"cents": 5})
        [request] = await bank.agent.pending()
        alice, bob = bank.users.values()
        for principal, by in [(alice, None), (alice, "boss"), (None, "alice"), (bob, None)]:
            with pytest.raises(Forbidden):
                await bank.agent.session(request.session, principal=principal).approve(
                    request.id, by=by
                )
    assert not bank.paid


async def test_an_ordinary_call_runs_each_time(bank):
    async with bank.serve() as client:
        for _ in range(3):
            await client.call_tool("tip", {"cents": 5})
    assert bank.paid == [5, 5, 5]


async def test_a_call_whose_outcome_is_unknown_is_repeated_only_with_approval(bank):
    async with bank.serve() as client:
        assert outcome(await client.call_tool("stuck")) == "unknown"
        assert outcome(await client.call_tool("stuck")) == "pending"
        assert bank.paid == [1]
        await bank.decide()
        assert outcome(await client.call_tool("stuck")) == "ok"


async def test_a_repeat_gets_the_result_that_a_person_has_settled(bank):
    async with bank.serve() as client:
        await client.call_tool("stuck")
        session = bank.agent.session((await bank.agent.sessions())[0].id)
        await session.resolve(*(await session.state()).unknown, "It went through.")
        assert (await client.call_tool("stuck")).content[0].text == "It went through."
    assert bank.paid == [1]


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
async def test_a_client_that_leaves_does_not_break_a_side_effect_off(bank, mode):
    async with bank.serve():
        async with connected(bank.url, "alice", mode=mode) as leaver:
            call = asyncio.create_task(leaver.call_tool("slow"))
            await bank.started.wait()
            call.cancel()
            await asyncio.wait([call])
        await asyncio.sleep(0.1)
        bank.go.set()
        session = bank.agent.session((await bank.agent.sessions())[0].id)
        assert (await session.wait()).calls[0].outcome == "ok"
    assert bank.paid == [1]


def test_approvals_with_no_store_are_refused_at_the_start():
    agent = Agent(tools=[tool(lambda: 1, name="pay", approval=True)])
    with pytest.raises(ConfigError, match="Give the agent a store"):
        mcp_app(agent, {}.get)
