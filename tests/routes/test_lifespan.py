"""What an app does before and after a request."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Request

from tests.support.mcp_serving import served
from treadle import Agent, Principal
from treadle.routes import Lifespan, dispatch, expose, route_tools

ALICE = Principal("alice", ["tools:*"])


def shop(job=None, **facts):
    steps = []

    @asynccontextmanager
    async def lifespan(_):
        steps.append("up")
        yield {"pool": "ready"}
        steps.append("down")

    app = FastAPI(lifespan=lifespan)

    @app.post("/pool")
    @expose(**facts)
    async def pool(request: Request, tasks: BackgroundTasks):
        if job:
            tasks.add_task(job)
        return request.state.pool

    return app, steps


def agent_for(app):
    return Agent(tools=route_tools(app), plugins=[Lifespan(app)])


async def works(agent):
    return (await agent.call("pool", principal=ALICE)).text == '"ready"'


@pytest.mark.parametrize("by_server", [True, False])
async def test_a_route_gets_the_lifespans_state_which_starts_once(by_server):
    app, steps = shop()
    async with agent_for(app) as agent, served(app) if by_server else nullcontext():
        assert await works(agent)
    assert steps == ["up", "down"]


async def test_a_later_agent_starts_the_app_again():
    app, steps = shop()
    for _ in range(2):
        async with agent_for(app) as agent:
            assert await works(agent)
    assert steps == ["up", "down"] * 2


async def test_the_app_stays_up_until_the_last_agent_closes():
    app, steps = shop()
    async with agent_for(app) as last:
        async with agent_for(app) as first:
            assert all(await asyncio.gather(works(first), works(last)))
        assert await works(last)
    assert steps == ["up", "down"]


async def test_a_background_task_that_fails_does_not_turn_a_success_into_a_failure(caplog):
    async with agent_for(shop(lambda: 1 / 0)[0]) as agent:
        assert await works(agent)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("method", "outcome"), [("POST", "unknown"), ("GET", "ok")])
async def test_a_commit_that_fails_after_the_response_is_no_success(method, outcome):
    def transaction():
        yield
        raise OSError("The commit failed.")

    def orders(_=Depends(transaction)): ...  # noqa: B008

    app = FastAPI(dependencies=[Depends(orders)])
    app.api_route("/", methods=[method])(expose("save")(lambda: "Saved."))
    async with agent_for(app) as agent:
        assert (await agent.call("save", principal=ALICE)).calls[0].outcome == outcome


@pytest.mark.parametrize("timeout", [None, 0.1])
async def test_a_write_is_no_success_until_its_slow_commit_is(monkeypatch, timeout):
    monkeypatch.setattr(dispatch, "AFTERWORK_SECONDS", 0)

    async def transaction():
        yield
        await asyncio.sleep(0.3)
        raise OSError("The commit failed.")

    app = FastAPI(dependencies=[Depends(transaction)])
    app.post("/")(expose("save", timeout=timeout)(lambda: "Saved."))
    async with agent_for(app) as agent:
        assert (await agent.call("save", principal=ALICE)).calls[0].outcome == "unknown"


@pytest.mark.parametrize(("patience", "timeout"), [(0.01, None), (600, 0.5)])
async def test_a_long_background_task_outlives_its_call_and_ends_before_shutdown(
    monkeypatch, patience, timeout
):
    monkeypatch.setattr(dispatch, "AFTERWORK_SECONDS", patience)
    go = asyncio.Event()

    async def export():
        await go.wait()
        await asyncio.sleep(0.01)
        steps.append("exported")

    app, steps = shop(export, timeout=timeout)
    async with agent_for(app) as agent:
        assert await works(agent)
        go.set()
    assert steps == ["up", "exported", "down"]


async def test_a_commit_before_the_response_does_not_wait_for_background_tasks(monkeypatch):
    monkeypatch.setattr(dispatch, "AFTERWORK_SECONDS", 0)
    steps, go = [], asyncio.Event()

    async def transaction():
        yield
        steps.append("committed")

    async def save(tasks: BackgroundTasks):
        tasks.add_task(go.wait)

    app = FastAPI(dependencies=[Depends(transaction, scope="function")])
    app.post("/")(expose("save", timeout=5)(save))
    async with agent_for(app) as agent:
        [call] = (await agent.call("save", principal=ALICE)).calls
        go.set()
    assert (call.outcome, steps) == ("ok", ["committed"])
