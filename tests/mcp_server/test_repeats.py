import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from uuid import uuid4

import pytest
from pydantic import BaseModel, SecretStr, model_validator

from tests.support.mcp_serving import connected, served
from tests.support.waiting import until
from treadle import Agent, ConfigError, Context, Forbidden, Principal, Session, StoreError, tool
from treadle.mcp_server import calls, mcp_app
from treadle.plugins import Audit
from treadle.tools import NOT_DONE
from treadle.types.events import PluginEvent


class Order(BaseModel):
    reference: str = ""

    @model_validator(mode="after")
    def stamp(self):
        self.reference = self.reference or uuid4().hex
        return self


@pytest.fixture
def bank(tmp_path):
    bank = SimpleNamespace(paid=[], audited=[], started=asyncio.Event(), go=asyncio.Event())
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

    async def wire(account: str, note: str):
        if (await pay(1))["receipt"] == 1:
            raise TimeoutError

    @tool(approval=True)
    async def buy(order: Order):
        return await pay(1)

    @tool(approval=True)
    async def redeem(voucher: SecretStr):
        bank.paid.append(voucher.get_secret_value())

    @asynccontextmanager
    async def serve(busy_timeout=60, stored=True, **options):
        tools = [tool(pay, name="tip"), slow, wire, tool(stuck, timeout=0.05)]
        tools += [tool(pay, approval=True), buy, redeem] if stored else []
        store = tmp_path / "db.db" if stored else None
        bank.agent = Agent(
            tools=tools,
            store=store,
            busy_timeout=busy_timeout,
            plugins=[Audit(bank.audited.append)],
        )
        async with (
            bank.agent,
            served(mcp_app(bank.agent, bank.users.get, **options)) as bank.url,
            connected(bank.url, "alice") as client,
        ):
            try:
                yield client
            finally:
                bank.go.set()

    async def decide(approved=True):
        [request] = await bank.agent.pending()
        await bank.agent.session(request.session).decide(request.id, approved, by="boss")

    async def session():
        [info] = await bank.agent.sessions(mcp=True)
        return bank.agent.session(info.id)

    bank.serve, bank.decide, bank.session = serve, decide, session
    return bank


def spy(monkeypatch, owner, name):
    seen, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **kw: seen.append(a) or method(*a, **kw))
    return seen


def first_left(monkeypatch):
    """A test of whether the server has noticed that its first caller is gone."""
    made = spy(monkeypatch, calls.Calls, "make")
    return lambda: made[0][1].left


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
        late = await client.call_tool("pay", {"cents": 5})
        assert late.structured_content == {"receipt": 1}
        assert late.content[-1].text.startswith("This is the result of the same call at")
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


async def test_a_calls_session_is_titled_and_is_not_listed_among_conversations(bank):
    async with bank.serve() as client:
        await client.call_tool("tip", {"cents": 5})
        assert not await bank.agent.sessions()
        assert [info.title for info in await bank.agent.sessions(mcp=True)] == ["tip"]


@pytest.mark.parametrize("stored", [True, False])
async def test_identical_calls_that_are_made_together_each_run(bank, monkeypatch, stored):
    monkeypatch.setattr(calls, "_TOGETHER_SECONDS", 60)  # A busy machine spreads them out.
    async with bank.serve(stored=stored) as client:
        done = await asyncio.gather(*(client.call_tool("tip", {"cents": 5}) for _ in range(8)))
    assert sorted(it.structured_content["receipt"] for it in done) == list(range(1, 9))


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("first_leaves", [True, False])
async def test_a_retry_of_a_running_call_runs_nothing_and_says_so(
    bank, monkeypatch, first_leaves, stored
):
    monkeypatch.setattr(calls, "_TOGETHER_SECONDS", 60 if first_leaves else 0)
    made, left = spy(monkeypatch, Session, "call"), first_left(monkeypatch)
    async with bank.serve(stored=stored) as client:
        first = asyncio.create_task(client.call_tool("slow"))
        await bank.started.wait()
        if first_leaves:
            first.cancel()
            await until(left)
        retry = asyncio.create_task(client.call_tool("slow"))
        await until(lambda: len(made) == 2)
        bank.go.set()
        await asyncio.wait([first, retry])
    assert (retry.result().structured_content, bank.paid) == ({"receipt": 1}, [1])
    assert "identical call just before" in retry.result().content[-1].text


async def test_a_retry_that_outwaits_the_busy_timeout_is_told_not_to_repeat(bank, monkeypatch):
    monkeypatch.setattr(calls, "_TOGETHER_SECONDS", 0)
    async with bank.serve(busy_timeout=0.05) as client:
        first = asyncio.create_task(client.call_tool("slow"))
        await bank.started.wait()
        retry = await client.call_tool("slow")
        bank.go.set()
        assert (outcome(await first), outcome(retry), bank.paid) == ("ok", "unknown", [1])


async def test_a_store_that_fails_after_a_call_does_not_hide_its_result(bank, monkeypatch):
    async with bank.serve() as client:
        await client.call_tool("tip", {"cents": 5})
        append = bank.agent.open_store.append

        async def failing(session, events, **options):
            if isinstance(events[0], PluginEvent):
                raise StoreError("The disk is full.")
            return await append(session, events, **options)

        monkeypatch.setattr(bank.agent.open_store, "append", failing)
        assert outcome(await client.call_tool("tip", {"cents": 5})) == "ok"


async def test_an_approval_is_found_again_when_a_validator_makes_values_up(bank):
    async with bank.serve() as client:
        await client.call_tool("buy", {"order": {}})
        await bank.decide()
        assert outcome(await client.call_tool("buy", {"order": {}})) == "ok"


async def test_calls_that_differ_only_in_a_masked_value_are_not_repeats(bank):
    async with bank.serve() as client:
        await client.call_tool("redeem", {"voucher": "one"})
        await bank.decide()
        assert outcome(await client.call_tool("redeem", {"voucher": "two"})) == "pending"
        assert outcome(await client.call_tool("redeem", {"voucher": "one"})) == "ok"
    assert bank.paid == ["one"]


async def test_a_call_whose_outcome_is_unknown_is_repeated_only_with_approval(bank):
    async with bank.serve() as client:
        assert outcome(await client.call_tool("stuck")) == "unknown"
        assert outcome(await client.call_tool("stuck")) == "pending"
        assert bank.paid == [1]
        await bank.decide()
        assert outcome(await client.call_tool("stuck")) == "ok"


@pytest.mark.parametrize("stored", [True, False])
async def test_a_reworded_retry_is_held_back_while_an_outcome_is_unknown(bank, stored):
    async with bank.serve(stored=stored) as alice, connected(bank.url, "bob") as bob:

        async def wire(client, account, note):
            return outcome(await client.call_tool("wire", {"account": account, "note": note}))

        assert await wire(alice, "A", "first") == "unknown"
        held_back = "pending" if stored else "denied"
        assert (await wire(alice, "A", "again"), bank.paid) == (held_back, [1])
        assert bank.audited[-1].arguments == {"account": "A", "note": "again"}
        assert "A similar call" in bank.audited[-1].reason
        assert [await wire(alice, "B", "rent"), await wire(bob, "A", "again")] == ["ok", "ok"]
        if stored:
            [call] = await bank.agent.unsettled()
            await bank.agent.session(call.session).resolve(call.call_id, NOT_DONE)
            assert await wire(alice, "A", "once more") == "ok"
            await bank.decide()
            assert await wire(alice, "A", "again") == "ok"


async def test_with_no_store_an_unknown_outcome_bars_a_repeat_past_the_time_for_replays(bank):
    async with bank.serve(stored=False, replay_seconds=0.01) as client:
        assert outcome(await client.call_tool("stuck")) == "unknown"
        await asyncio.sleep(0.05)
        assert outcome(await client.call_tool("stuck")) == "denied"
        assert bank.paid == [1]


async def test_a_repeat_gets_the_result_that_a_person_has_settled(bank):
    async with bank.serve() as client:
        await client.call_tool("stuck")
        session = await bank.session()
        await session.resolve(*(await session.state()).unknown, "It went through.")
        assert (await client.call_tool("stuck")).content[0].text == "It went through."
    assert bank.paid == [1]


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
async def test_a_client_that_leaves_breaks_nothing_off_and_its_retry_gets_the_result(
    bank, monkeypatch, mode
):
    left = first_left(monkeypatch)
    async with bank.serve() as client:
        async with connected(bank.url, "alice", mode=mode) as leaver:
            call = asyncio.create_task(leaver.call_tool("slow"))
            await bank.started.wait()
            call.cancel()
            await asyncio.wait([call])
        await until(left)
        bank.go.set()
        session = await bank.session()

        async def is_over():
            return (await session.state()).plugin_data

        await until(is_over)
        retry, again = [await client.call_tool("slow") for _ in range(2)]
    assert (retry.structured_content, retry.meta["treadle/replayed"]) == ({"receipt": 1}, True)
    assert again.structured_content == {"receipt": 2}


async def test_with_no_store_a_side_effect_still_reports_progress():
    heard = []

    async def build(context: Context):
        context.output("Linking.")
        await until(lambda: heard)

    async def on_progress(step, total, message):
        heard.append(message)

    app = mcp_app(Agent(tools=[build]), lambda token: Principal(token, ["tools:*"]))
    async with served(app) as url, connected(url, "alice") as client:
        assert outcome(await client.call_tool("build", progress_callback=on_progress)) == "ok"
    assert heard == ["Linking."]


async def test_with_no_store_an_idempotent_retry_has_the_first_key():
    keys = []

    @tool(idempotent=True)
    async def charge(order: str, context: Context):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError

    app = mcp_app(Agent(tools=[charge]), lambda token: Principal(token, ["tools:*"]))
    async with served(app) as url, connected(url, "alice") as client:
        ends = [outcome(await client.call_tool("charge", {"order": "A"})) for _ in range(3)]
    assert ends == ["interrupted", "ok", "ok"]
    assert keys[0] == keys[1] != keys[2]


def test_approvals_with_no_store_are_refused_at_the_start():
    agent = Agent(tools=[tool(lambda: 1, name="pay", approval=True)])
    with pytest.raises(ConfigError, match="Give the agent a store"):
        mcp_app(agent, {}.get)
