"""Two hundred users at once, each of whom also tries a neighbour's ticket, session and approval."""

import asyncio
import json

import aiohttp
import pytest
from fastapi import FastAPI, HTTPException, Request

from tests.support.mcp_serving import served
from treadle import Agent, ApprovalClosed, Forbidden, ModelAdapter, Principal, ToolCall
from treadle.mcp_server import mcp_app
from treadle.routes import expose, principal_of, route_tools

USERS = {str(n): Principal(str(n), ["tools:*"]) for n in range(200)}
HEADERS = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call"}
META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


def neighbour(id):
    return str((int(id) + 1) % len(USERS))


def attempts(id):
    return [("show", {"id": id}), ("show", {"id": neighbour(id)}), ("refund", {"cents": 5})]


class Nosy(ModelAdapter):
    async def stream(self, request):
        if len(request.messages) > 1:
            yield "Done."
            return
        for name, arguments in attempts(request.messages[0].text):
            yield ToolCall(name, name, arguments)


@pytest.fixture
async def desk(tmp_path):
    app, refunded = FastAPI(), []

    @app.middleware("http")
    async def sign_in(request, call_next):
        request.state.user = principal_of(request)
        await asyncio.sleep(0.01)  # The others get in between.
        return await call_next(request)

    @app.get("/tickets/{id}")
    @expose()
    def show(id: str, request: Request):
        if id != request.state.user.id:
            raise HTTPException(403)
        return {"owner": id}

    @app.post("/refunds")
    @expose(approval=True)
    async def refund(cents: int, request: Request):
        refunded.append(request.state.user.id)
        return {"to": request.state.user.id}

    async with Agent(Nosy(), tools=route_tools(app), store=tmp_path / "desk.db") as agent:
        app.add_route("/mcp", mcp_app(agent, USERS.get))
        yield app, agent, refunded


async def test_runs_at_once_reach_only_their_own(desk):
    _, agent, refunded = desk
    runs = [agent.bind(user).run(id, session=id) for id, user in USERS.items()]
    results = dict(zip(USERS, await asyncio.gather(*runs), strict=True))

    async def pry_then_finish(id):
        own, other = results[id].steps[0].calls
        assert (json.loads(own.text), other.outcome) == ({"owner": id}, "denied")
        bound, theirs = agent.bind(USERS[id]), results[neighbour(id)].pending[0]
        stolen = bound.session(theirs.session)
        for attempt in (
            stolen.events,
            stolen.fork,
            stolen.resume,
            lambda: stolen.approve(theirs.id),
        ):
            with pytest.raises(Forbidden):
                await attempt()
        with pytest.raises(ApprovalClosed):
            await bound.session(id).approve(theirs.id)
        assert [request.principal for request in await bound.pending()] == [id]
        done = await agent.session(id).approve(results[id].pending[0].id, by="manager")
        assert json.loads(done.calls[-1].text) == {"to": id}

    await asyncio.gather(*map(pry_then_finish, USERS))
    assert sorted(refunded) == sorted(USERS)


async def test_mcp_callers_at_once_reach_only_their_own(desk):
    app, agent, refunded = desk
    unlimited = aiohttp.TCPConnector(limit=0, force_close=True)
    async with served(app) as url, aiohttp.ClientSession(connector=unlimited) as http:

        async def call(id, name, arguments):
            params = {"name": name, "arguments": arguments, "_meta": META}
            request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            headers = HEADERS | {"Authorization": f"Bearer {id}", "Mcp-Name": name}
            response = await http.post(f"{url}/mcp", json=request, headers=headers)
            return json.loads((await response.text()).rpartition("data: ")[2])["result"]

        async def first_visit(id):
            own, other, refund = [await call(id, *attempt) for attempt in attempts(id)]
            assert (own["structuredContent"], other["isError"]) == ({"owner": id}, True)
            return refund["structuredContent"]["id"]

        waiting = await asyncio.gather(*map(first_visit, USERS))
        requests = {request.id: request for request in await agent.pending()}
        assert [requests[id].principal for id in waiting] == list(USERS)
        for id in waiting[::2]:
            await agent.session(requests[id].session).decide(id, True, by="manager")
        await asyncio.gather(*(call(id, "refund", {"cents": 5}) for id in USERS))
    assert sorted(refunded, key=int) == list(USERS)[::2]
