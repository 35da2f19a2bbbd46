"""MCP has no conversations, so each distinct call gets a session, and its repeats return to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from treadle.agent import Agent
from treadle.runtime import Session
from treadle.sessions import SessionState
from treadle.tools import Tool
from treadle.types import Content, OutputDelta, Pending, Principal, Result, Text
from treadle.types import events as log

Progress = Callable[[str], Awaitable[None]]
_SURFACE = "mcp"
_DELIVERED = "mcp.delivered"


class Answer(NamedTuple):
    outcome: log.Outcome
    content: tuple[Content, ...]
    replayed: bool = False


class Calls:
    def __init__(self, agent: Agent[Any], replay_seconds: float, place: str = "") -> None:
        """Calls count as identical only between servers of the same `place`."""
        self._place = place
        self._agent = agent
        self._replay_seconds = replay_seconds

    async def make(
        self,
        principal: Principal,
        name: str,
        tool: Tool | None,
        arguments: dict[str, Any],
        progress: Progress | None,
    ) -> Answer | Pending:
        """`tool` is `None` if the principal may not use it, which the pipeline then tells it."""
        agent = self._agent
        key = self._key(principal, tool, arguments) if tool else None
        if not key and not (progress and tool and not tool.approval):
            return _answer(await agent.call(name, arguments, principal=principal, surface=_SURFACE))
        session = agent.session(key, principal=principal)
        state = await session.state()
        # Identical calls at once, in any process, choose the same id, and so are one input.
        last = state.turns[-1] if state.turns else None
        id = (
            last.input.id
            if last and last.input.call and not last.ended
            else f"mcp-{len(state.turns)}"
        )
        if stored := await self._stored(session, state):
            return stored
        relay = progress and asyncio.create_task(_relay(session, state.seq, progress))
        before = state.seq
        try:
            result = await session.call(name, arguments, surface=_SURFACE, id=id)
            if relay and state.stopped_at > before:
                await relay
        finally:
            if relay:
                relay.cancel()
        if result.calls and (last or (tool and tool.approval)):  # Else nobody can have decided it.
            await _mark_delivered(session, state, result.calls[0])
        return _answer(result)

    def _key(self, principal: Principal, tool: Tool, arguments: dict[str, Any]) -> str | None:
        """The call's session, if there will be anything to remember about it."""
        if self._agent.runtime.store is None or (tool.read_only and not tool.approval):
            return None
        with suppress(Exception):  # The pipeline reports invalid arguments.
            plain = tool.plain(tool.validate(arguments))
            call = (self._agent.name, ascii(self._place), principal.id, tool.name, plain)
            return "mcp-" + sha256(msgspec.json.encode(call, order="sorted")).hexdigest()[:40]
        return None

    async def _stored(self, session: Session[Any], state: SessionState) -> Answer | None:
        """The result of the last call, if a person had a hand in it and it is still fresh."""
        if state.turn or not state.turns or not state.turns[-1].input.call:
            return None
        last = state.turns[-1]
        if not last.results:
            return None
        finished, now = last.results[0], time.time()
        settled = [told for _, told in state.settled if told.call_id == finished.call_id]
        event = settled[0] if settled else finished
        # The caller must hear it once, however late it asks, or it would ask for the same again.
        delivered = _delivered_at(state, event)
        until = (
            delivered + self._replay_seconds if delivered else event.at + self._agent.approval_ttl
        )
        if now >= until or (delivered and finished.outcome in ("interrupted", "not_run")):
            return None
        if not settled:
            events = await session.events(last.seq)
            if not any(isinstance(it, log.ApprovalDecided) for it in events):
                return None
        await _mark_delivered(session, state, event)
        return Answer("ok" if settled else finished.outcome, event.content, replayed=True)


def _answer(result: Result[Any]) -> Answer | Pending:
    if result.pending:
        return result.pending[0]
    if not result.calls:
        return Answer("not_run", (Text("This call was not run. Make it again."),))
    return Answer(result.calls[0].outcome, result.calls[0].content)


def _delivered_at(state: SessionState, event: log.Event) -> float | None:
    at: float | None = state.plugin_data.get(_DELIVERED, {}).get(event.id)
    return at


async def _mark_delivered(session: Session[Any], state: SessionState, event: log.Event) -> None:
    if not _delivered_at(state, event):
        mark = log.PluginEvent(_DELIVERED, {event.id: time.time()})
        await session.store.append(session.id, [mark], after=state.seq)


async def _relay(session: Session[Any], after: int, progress: Progress) -> None:
    async with aclosing(session.follow(after)) as events:
        async for event in events:
            if isinstance(event, log.TurnEnded | log.TurnPaused):
                return
            if isinstance(event, OutputDelta):
                await progress(event.text)
