"""To its caller, a turn behaves as if it ran in the caller's own task."""

import asyncio

import pytest

from tests.support.server import Call
from treadle import Agent, ModelAdapter, ToolCall
from treadle.sessions.stores.jsonl import JsonlStore


class Calling(ModelAdapter):
    """Calls one tool twice, without ever waiting."""

    def __init__(self, name):
        self.script = [ToolCall("a", name, {}), ToolCall("b", name, {}), "Done."]

    async def stream(self, request):
        yield self.script.pop(0)


@pytest.fixture
async def eager_tasks():
    loop = asyncio.get_running_loop()
    loop.set_task_factory(getattr(asyncio, "eager_task_factory", None))  # From Python 3.12.
    yield
    loop.set_task_factory(None)


async def test_a_sub_agent_may_not_wait_for_the_turn_that_it_works_for(make_agent, caplog):
    async def again() -> None:
        await boss.run("Again", session="s")

    clerk = make_agent(name="clerk", tools=[again], store=None)
    boss = make_agent(Call("clerk", {"task": "Go"}), Call("again"), tools=[clerk], busy_timeout=1)
    await boss.run("Go", session="s")
    assert "inside a turn" in caplog.text
    assert len((await boss.session("s").state()).turns) == 1


@pytest.mark.usefixtures("eager_tasks")
async def test_a_cancel_that_is_pending_as_a_turn_starts_stops_it():
    payments = []

    async def pay() -> None:
        payments.append(1)
        await asyncio.sleep(0)

    async def cancelled_run():
        asyncio.current_task().cancel()  # As Ctrl-C does, between two awaits.
        await Agent(Calling("pay"), tools=[pay]).run("Go")

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(cancelled_run())
    assert payments == []


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_an_exit_inside_a_turn_reaches_the_caller_and_spares_the_event_loop(kind):
    async def instructions(context):
        raise kind

    async def serve():
        with pytest.raises(kind):
            await Agent(Calling("pay"), instructions=instructions).run("Go")
        return "Still serving."

    assert asyncio.run(serve()) == "Still serving."


async def test_a_log_that_is_removed_in_mid_turn_is_not_begun_again_with_that_turns_end(
    make_agent, bank, tmp_path
):
    bank.open.clear()
    store = JsonlStore(tmp_path)
    agent = make_agent(Call("refund", {"order": "1"}), tools=[bank.refund()], store=store)
    run = asyncio.create_task(agent.run("Go", session="s"))
    await bank.entered.wait()
    (tmp_path / "s.jsonl").unlink()
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert (await agent.run("Again", session="s")).text == "Done."
    await store.aclose()
