"""MCP has no conversations, so each distinct call gets a session, and its repeats return to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, NamedTuple

import anyio
import msgspec

from treadle.agent import Agent
from treadle.errors import SessionBusy, StoreError
from treadle.mcp_server.memory import Memory
from treadle.runtime import MCP_PREFIX, Options, Session, identity
from treadle.sessions import SessionState
from treadle.tools import Tool
from treadle.types import Content, OutputDelta, Pending, Principal, Result, Text
from treadle.types import events as log

Progress = Callable[[str], Awaitable[None]]
_OPTIONS: Options = {"surface": "mcp", "self_approval": False}
"""An outside caller has no conversation in which a person could have agreed."""
_HEARD, _MISSED = "mcp.heard", "mcp.missed"
"""Marks on a result: a caller got it, or had left by then."""
_TOGETHER_SECONDS = 1.0
"""No client times out this soon, so a twin that comes sooner is no retry."""
_BUSY = "An identical call is still running. Do not repeat it: check, or tell the user."
_RETRIED = "This is the result of an identical call just before. To do it twice, call again."


class Answer(NamedTuple):
    outcome: log.Outcome
    content: tuple[Content, ...]
    replayed: bool = False
    note: str = ""
    """For the model, which sees no metadata, where it might take an old result for a new one."""


@dataclass(slots=True)
class Call:
    principal: Principal
    tool: Tool
    arguments: dict[str, Any]
    progress: Progress | None
    came: float = field(default_factory=time.monotonic)
    left: bool = False
    """Its caller has cancelled or disconnected."""
    work: asyncio.Task[Answer | Pending] = field(init=False)


class Calls:
    def __init__(self, agent: Agent[Any], replay_seconds: float, folder: str | None) -> None:
        """`folder` is that of a server on stdio. Calls are identical only within one folder."""
        self._agent = agent
        self._replay_seconds = replay_seconds
        self._folder = folder
        self._newest: dict[str, Call] = {}
        """For each session, of the calls that this process has under way."""
        self._memory = Memory()

    async def make(self, call: Call) -> Answer | Pending:
        key = self._key(call)
        twin = self._newest.get(key)
        together = twin and not twin.left and call.came - twin.came < _TOGETHER_SECONDS
        ahead = twin if together else None
        # In a task of its own: the SDK cancels over and over, which would break into clean-up.
        call.work = asyncio.create_task(self._answer(call, key, ahead))
        if key and (ahead or not twin):
            self._newest[key] = call
        try:
            return await asyncio.shield(call.work)
        except asyncio.CancelledError:
            call.left = True
            # Over HTTP a cancel looks like a dropped connection, which must not stop a payment.
            if call.tool.read_only or self._folder is not None:
                call.work.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([call.work])
            raise
        finally:
            if self._newest.get(key) is call:
                del self._newest[key]

    def _key(self, call: Call) -> str:
        """The call's session, if there will be anything to remember about it."""
        agent, tool = self._agent, call.tool
        can_matter = (tool.approval or not tool.read_only) and agent.may_use(tool, call.principal)
        if not can_matter or (plain := identity(tool, call.arguments)) is None:
            return ""
        parts = (agent.name, ascii(self._folder), call.principal.id, tool.name, plain)
        return MCP_PREFIX + sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:40]

    async def _answer(self, call: Call, key: str, ahead: Call | None) -> Answer | Pending:
        agent, principal, tool = self._agent, call.principal, call.tool
        if not key and (tool.approval or not call.progress):  # Nothing to keep, or to follow.
            result = await agent.call(tool.name, call.arguments, principal=principal, **_OPTIONS)
            return _answer_in(result)
        if ahead:
            await asyncio.wait([ahead.work])
        store = await self._memory.hold(key) if key and agent.open_store is None else None
        state = SessionState()
        try:
            session = agent.session(key or None, principal=principal, store=store)
            state = await session.state()
            stored = await self._stored(session, state, may_be_retry=not ahead)
            return stored or await _run(call, session, state)
        finally:
            if store:  # An open outcome guards repeats for as long as one would wait for approval.
                for_retry = self._replay_seconds if call.left else 0
                self._memory.release(key, agent.approval_ttl if state.guards else for_retry)

    async def _stored(
        self, session: Session[Any], state: SessionState, may_be_retry: bool
    ) -> Answer | None:
        """The last result, while it is fresh, if a person had a hand in it or nobody got it."""
        last = state.turns[-1] if state.turns and not state.turn else None
        if not (last and last.input.call and last.results):
            return None
        finished, now = last.results[0], time.time()
        settled = [told for _, told in state.settled if told.call_id == finished.call_id]
        event = settled[0] if settled else finished
        outcome: log.Outcome = "ok" if settled else finished.outcome
        heard, is_old = _marked_at(state, _HEARD, event), now - event.at > self._replay_seconds
        if settled or any(type(it) is log.ApprovalDecided for it in await session.events(last.seq)):
            # The caller must hear it once, however late, or it would ask for the same again.
            until = heard + self._replay_seconds if heard else event.at + self._agent.approval_ttl
            if now >= until or (heard and outcome in ("interrupted", "not_run")):
                return None
            note = f"This is the result of the same call at {moment(event.at)}." if is_old else ""
        else:
            missed = _marked_at(state, _MISSED, event) and not heard
            if not (missed and may_be_retry and outcome == "ok") or is_old:
                return None
            note = _RETRIED
        await _mark(session, state, _HEARD, event)
        return Answer(outcome, event.content, True, note)


async def _run(call: Call, session: Session[Any], state: SessionState) -> Answer | Pending:
    # A repeat, in any process, takes the id of the call that is open, and so is one input.
    earlier = state.turn if state.turn and state.turn.input.call else None
    id = earlier.input.id if earlier else f"mcp-{len(state.turns)}"
    is_retry = earlier and not earlier.approvals and call.tool.approval is not True
    before = state.seq
    relay = call.progress and asyncio.create_task(_relay(session, before, call.progress))
    try:
        result = await session.call(call.tool.name, call.arguments, **_OPTIONS | {"id": id})
        if relay and state.stopped_at > before and not call.left:
            await relay
    except SessionBusy:
        return Answer("unknown", (Text(_BUSY),))
    finally:
        if relay:
            relay.cancel()
    if result.calls and (call.left or before or call.tool.approval):  # Else it is never replayed.
        await _mark(session, state, _MISSED if call.left else _HEARD, result.calls[-1])
    answer = _answer_in(result)
    if is_retry and isinstance(answer, Answer) and answer.outcome == "ok":
        return answer._replace(replayed=True, note=_RETRIED)
    return answer


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _answer_in(result: Result[Any]) -> Answer | Pending:
    if result.pending:
        return result.pending[0]
    if not result.calls:
        return Answer("not_run", (Text("This call was not run. Make it again."),))
    return Answer(result.calls[-1].outcome, result.calls[-1].content)


def _marked_at(state: SessionState, mark: str, event: log.Event) -> float | None:
    at: float | None = state.plugin_data.get(mark, {}).get(event.id)
    return at


async def _mark(session: Session[Any], state: SessionState, mark: str, event: log.Event) -> None:
    if not _marked_at(state, mark, event):
        marked = log.PluginEvent(mark, {event.id: time.time()})
        with suppress(StoreError):  # An error in place of the result would invite a repeat.
            await session.store.append(session.id, [marked], after=state.seq)


async def _relay(session: Session[Any], after: int, progress: Progress) -> None:
    async with aclosing(session.follow(after)) as events:
        async for event in events:
            if isinstance(event, log.TurnEnded | log.TurnPaused):
                return
            if isinstance(event, OutputDelta):
                await progress(event.text)
