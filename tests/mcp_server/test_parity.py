"""One table of cases, for a route and a local tool: through a model, and through an MCP client."""

import asyncio
import time
from contextlib import asynccontextmanager
from typing import NamedTuple

import pytest
from fastapi import FastAPI, HTTPException, Request
from msgspec.structs import asdict

from tests.support.mcp_serving import connected, served
from treadle import Agent, Principal, RateLimit, ToolCall, tool
from treadle.mcp_server import mcp_app
from treadle.models.adapter import ScriptedModel
from treadle.plugins import Audit
from treadle.routes import expose, principal_of, route_tools

ALICE = Principal("alice", ["tools:tickets.*", "tool:refunds.create", "tool:local"])


class Case(NamedTuple):
    tool: str
    arguments: dict
    outcome: str
    effects: int = 0
    decision: bool | None = None
    times: int = 1


CASES = {
    "allowed": Case("tickets.show", {"id": 1}, "ok"),
    "out of scope": Case("users.delete", {}, "denied"),
    "refused by the route": Case("tickets.show", {"id": 2}, "denied"),
    "refused by the agent's policy": Case("refunds.create", {"cents": 10**6}, "denied"),
    "invalid": Case("refunds.create", {"cents": "lots"}, "invalid"),
    "approved": Case("refunds.create", {"cents": 5, "iban": "DE1"}, "ok", 1, True),
    "rejected": Case("refunds.create", {"cents": 5}, "rejected", 0, False),
    "expired": Case("refunds.create", {"cents": 5}, "expired"),
    "rate-limited": Case("tickets.show", {"id": 1}, "rate_limited", times=3),
    "local, approved": Case("local", {"cents": 5}, "ok", 1, True),
}


def desk(case):
    app, effects, audit = FastAPI(), [], []

    @app.get("/tickets/{id}")
    @expose("tickets.show")
    async def show(id: int, request: Request) -> dict[str, str]:
        if id != 1:
            raise HTTPException(403, "Not yours.")
        return {"owner": principal_of(request).id}

    @app.post("/refunds")
    @expose("refunds.create", approval=True, redact=["iban"])
    async def refund(cents: int, iban: str = ""):
        effects.append(cents)
        return {"refunded": cents}

    app.delete("/users")(expose("users.delete")(lambda: effects.append("deleted")))
    calls = [ToolCall("1", case.tool, case.arguments), "Done."] * case.times
    agent = Agent(
        ScriptedModel(*calls),
        tools=[*route_tools(app), tool(refund, name="local", approval=True)],
        policies=[lambda _, __, arguments: arguments.get("cents", 0) < 1000 or "Too much."],
        rate_limits=[RateLimit(2, 600)],
        plugins=[Audit(audit.append)],
        store="memory",
    )
    app.add_route("/mcp", mcp_app(agent, {"token": ALICE}.get))
    return app, agent, effects, audit


@asynccontextmanager
async def in_process(app, agent, case):
    session = agent.session("s", principal=ALICE)

    async def attempt():
        waits = (await session.state()).turn
        result = await (session.resume() if waits else session.run("Go"))
        return (result.calls[0].outcome, result.calls[0].text) if result.calls else None

    yield attempt


@asynccontextmanager
async def over_mcp(app, agent, case, mode):
    async with served(app) as url, connected(f"{url}/mcp", "token", mode=mode) as client:

        async def attempt():
            result = await client.call_tool(case.tool.replace(".", "_"), case.arguments)
            outcome = result.meta["treadle/outcome"]
            assert result.is_error == (outcome != "ok")
            return None if outcome == "pending" else (outcome, result.content[0].text)

        yield attempt


async def play(case, days_pass, surface, *options):
    app, agent, effects, audit = desk(case)
    async with agent, surface(app, agent, case, *options) as attempt:
        for _ in range(case.times):
            answer = await attempt()
        if answer is None:
            assert not effects
            if case.decision is None:
                await days_pass()
            else:
                [request] = await agent.pending()
                await agent.session(request.session).decide(request.id, case.decision, by="boss")
            answer = await attempt()
    varying = dict.fromkeys(["time", "surface", "session", "call_id", "duration"])
    return (answer, len(effects), [asdict(record) | varying for record in audit]), audit[-1].surface


@pytest.mark.parametrize("name", CASES)
async def test_the_outcome_and_the_audit_record_are_the_same_everywhere(name, monkeypatch):
    case, now, all_asked = CASES[name], time.time, asyncio.Barrier(3)

    async def days_pass():
        await all_asked.wait()
        monkeypatch.setattr(time, "time", lambda: now() + 8 * 24 * 3600)

    (direct, surface), *remote = await asyncio.gather(
        play(case, days_pass, in_process),
        play(case, days_pass, over_mcp, "legacy"),
        play(case, days_pass, over_mcp, "2026-07-28"),
    )
    (outcome, _), effects, records = direct
    ends = [it for it in records if it["outcome"] not in ("waiting", "started")]
    assert (outcome, effects, len(ends)) == (case.outcome, case.effects, case.times)
    assert (surface, records[-1]["tool"], records[-1]["principal"]) == ("agent", case.tool, "alice")
    assert "DE1" not in repr(records)
    assert remote == [(direct, "mcp")] * 2
