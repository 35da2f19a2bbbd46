"""The agent, and the three ways in: the app's own routes, a chat page and MCP."""

import asyncio
import json
from collections import deque
from pathlib import Path

from fastapi import FastAPI, HTTPException
from fastapi.responses import RedirectResponse

from treadle import Agent, ModelAdapter, Pending, Principal, RateLimit
from treadle.mcp_server import mcp_app
from treadle.plugins import Audit, Memory
from treadle.web import create_app

from .api import CurrentUser, create_api, token_of
from .app_tools import grant

INSTRUCTIONS = """\
You run a shop's support desk. Look a ticket up before you answer about it. Add a reply to it when
the customer tells you something new. Refund only what was paid; a manager is asked for you."""
GRANTS = grant.prefix("tickets").tool("refunds.create")


def create_desk(folder: Path, model: ModelAdapter | str | None = None) -> FastAPI:
    app, audit_file = create_api(folder / "desk.db"), folder / "audit.jsonl"
    database = app.state.database
    database.create()
    audit_file.touch(0o600)
    agent = app.state.agent = Agent(
        model,
        name="support",
        instructions=INSTRUCTIONS,
        tools=GRANTS.tools(app, "tickets.list", "tickets.show", "tickets.reply", "refunds.create"),
        scopes=GRANTS.scopes,
        rate_limits=[RateLimit(10, seconds=3600, scope="tool:refunds.create")],
        plugins=[Audit(audit_file), Memory()],
        store=folder / "sessions.db",
    )

    async def sign_in(token: str) -> Principal | None:
        user = await asyncio.to_thread(database.user, token=token)
        return user and Principal(user["id"], ["tools:*"], {"manager": bool(user["is_manager"])})

    def can_approve(user: Principal, request: Pending) -> bool:
        """Nobody approves their own request, so the manager's go to the shop's owner."""
        return user.claims["manager"] and request.principal != user.id

    @app.get("/login", include_in_schema=False)
    async def login(token: str) -> RedirectResponse:
        response = RedirectResponse("/chat/", 303)
        response.set_cookie("desk", token, httponly=True, samesite="strict")
        return response

    @app.get("/audit")
    def audit(user: CurrentUser) -> list[dict]:
        """The last hundred calls, from every surface."""
        if not user.is_manager:
            raise HTTPException(403, "Only a manager can read the audit trail.")
        with audit_file.open(encoding="utf-8") as lines:
            return [json.loads(line) for line in deque(lines, 100)]

    chat = create_app(
        agent,
        authenticate=lambda request: sign_in(token_of(request)),
        can_approve=can_approve,
        title="Support desk",
        suggestions=["List my tickets", "Show ticket 1", "Refund $49 on ticket 1"],
    )
    app.mount("/chat", chat)
    app.add_route("/mcp", mcp_app(agent, sign_in))
    return app
