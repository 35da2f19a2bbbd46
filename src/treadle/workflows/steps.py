"""The kinds of step: a call of a tool, and a wait for a time, a signal or a person."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from treadle.errors import ConfigError, ToolError, logger
from treadle.runtime.calls.approvals import CENTURY, announce, read_reply
from treadle.runtime.calls.audit import audit
from treadle.runtime.calls.checks import Job, StepTerms
from treadle.sessions.state import CallState
from treadle.tools import Tool
from treadle.tools.base import Parked
from treadle.tools.lossless import dumped
from treadle.tools.shapes import Shape
from treadle.types import ApprovalAsked, CallAsked, CallFinished, CallId, Pending, SignalTaken, Text
from treadle.types.data import new_id
from treadle.types.events import Outcome, Signalled, WaitKind
from treadle.types.messages import ToolCall, text_of
from treadle.workflows.changes import Changes
from treadle.workflows.replay import Replay, Step

_SHORT_SECONDS = 5
"""A longer pause between two attempts holds no process."""
_LONGEST_PAUSE = 3600
_AGAIN = " given back"


class Retry(NamedTuple):
    attempts: int = 1
    wait: float = 0.0


class CallStep(Step):
    def __init__(
        self,
        replay: Replay,
        tool: Tool,
        arguments: dict[str, Any],
        changes: Changes | None = None,
        retry: Retry | None = None,
        result_type: Any = Any,
    ) -> None:
        """A script's step has no `changes`. An unknown outcome ends it, and does not park it."""
        super().__init__(replay, tool.name, arguments)
        self.tool = tool
        self.encode: Callable[[Any], tuple[str, str] | None] = _exact
        self._changes = changes
        self._retry = retry or Retry()
        self._result_type = result_type
        self._end: CallFinished | None = None
        if (last := self.last) and not last.finished:
            replay.calls.tools[last.id] = tool
        if last and changes:
            changes.meet(last)

    def result(self) -> CallFinished | None:
        end = self._end or (last.finished if (last := self.last) else None)
        if self._end or not end or end.outcome == "ok":
            return end
        if self._changes and self.attempts and (kept := self._changes.kept(self.attempts[-1])):
            return kept
        is_retried = 0 < self._failures() < self._retry.attempts
        return None if is_retried or _is_void(end) or self._is_unsettled(end) else end

    async def advance(self) -> None:
        replay, last = self.replay, self.last
        if last and last.finished:
            if self._is_unsettled(last.finished):
                schema = {"schema": _schema(self._result_type)}
                await _wait(replay, last, "outcome", schema, reason="Its outcome is unknown.")
            if not _is_void(last.finished):
                await self._back_off(last.finished)
        terms = StepTerms(self.encode, hold=not replay.concurrent)
        is_judged = last and (last.started or (last.approvals and not last.finished))
        if self._changes and not (self.tool.read_only or is_judged):
            verdict = await self._changes.judge(self.tool, self.arguments, self.key)
            if isinstance(verdict, CallFinished):
                self._end = verdict
                return
            if verdict:
                terms = terms._replace(reason=verdict.reason, replaces=verdict.replaces)
        key, parent = self.attempt_key, replay.parent
        end = await replay.calls.make(self.tool, self.arguments, key, parent, terms)
        self._end = end if end.outcome == "ok" else None

    def _failures(self) -> int:
        """How many attempts have failed, if the last has failed in a way that may pass."""
        ends = [call.finished for call in self.attempts if call.finished]
        passing = [it for it in ends if it.outcome in ("error", "interrupted", "rate_limited")]
        return sum(not _is_void(it) for it in passing) if passing and passing[-1] is ends[-1] else 0

    def _is_unsettled(self, end: CallFinished) -> bool:
        guard = self.replay.turn.state.guards.get(end.call_id)
        return bool(self._changes and end.outcome == "unknown" and guard and guard.listed)

    async def _back_off(self, end: CallFinished) -> None:
        retry, replay = self._retry, self.replay
        until = end.at + min(retry.wait * 2.0 ** min(self._failures() - 1, 60), _LONGEST_PAUSE)
        if until - time.time() > _SHORT_SECONDS and replay.turn.caller.can_wait:
            call = await _opened(replay, f"{self.attempt_key} pause", "sleep", {})
            if _is_skipped(call):
                return
            await _wait(replay, call, "timer", {}, until, f"{self.name} is to be tried again.")
        await asyncio.sleep(until - time.time())


def _exact(value: Any) -> tuple[str, str] | None:
    """With `None`, the result is read from its text. An iterator has been used up for that."""
    with suppress(RecursionError, TypeError, UnicodeError):
        return None if isinstance(value, Iterator) else dumped(value)
    return None


def _schema(kind: Any) -> dict[str, Any] | None:
    with suppress(ConfigError):
        return None if kind is type(None) else Shape(kind, for_result=True).schema
    return None


def _is_void(end: CallFinished) -> bool:
    """It did nothing, or was broken off from outside and is safe to repeat. It is tried anew."""
    return end.outcome == "not_run" or (end.outcome == "interrupted" and not end.duration)


class WaitStep(Step):
    """It waits from its logged start, for `seconds` if they are given."""

    kind: WaitKind = "timer"
    reason = ""

    def __init__(
        self, replay: Replay, name: str, shown: dict[str, Any], seconds: float | None, shape: Shape
    ) -> None:
        super().__init__(replay, name, shown or None)
        self.shape = shape
        self._seconds = CENTURY if seconds is None else min(seconds, CENTURY)

    async def advance(self) -> None:
        replay, is_timer = self.replay, self.kind == "timer"
        call = await _opened(replay, self.attempt_key, self.name, self.arguments)
        first = (self.last and self.attempts[0]) or call
        assert first.asked
        until = first.asked.at + self._seconds
        if await self.take_what_has_come(call, until):
            return
        if time.time() >= until or _is_skipped(call):
            text = f"The time has passed. {self.reason}".strip()
            return await self.finish(call, "ok" if is_timer else "expired", text)
        details = {} if is_timer else self.arguments | {"schema": self.shape.schema}
        await _wait(replay, call, self.kind, details, until, self.reason)

    async def take_what_has_come(self, call: CallState, until: float) -> bool:
        return False

    async def finish(self, call: CallState, outcome: Outcome, text: str, by: str = "") -> None:
        if (job := Job(self.replay.turn, call, None)).auditors:
            await audit(job, outcome, settled_by=by)
        await job.record(CallFinished(call.id, self.name, outcome, (Text(text),)))


class SignalStep(WaitStep):
    kind = "signal"
    _has_given_back = False

    def give_back(self) -> None:
        root = self.replay.turn.lineage[-1]
        signal = root.state.received.get(f"{self.replay.turn.session} {self.key}")
        if signal and not (self._has_given_back or self.replay.dry):
            self._has_given_back = True
            if (id := signal.id + _AGAIN) not in root.state.signals:
                root.held.append(Signalled(signal.name, signal.payload, id=id, at=signal.at))

    async def take_what_has_come(self, call: CallState, until: float) -> bool:
        """Signals are sent to the topmost session, also where this workflow is another's step."""
        root, name = self.replay.turn.lineage[-1], self.arguments["name"]
        own = f"{self.replay.turn.session} {self.key}"
        while True:
            if signal := root.state.received.get(own):
                try:
                    self.shape.convert(signal.payload)
                except ToolError as error:  # It came early, so its sender could not be told.
                    self.reason = f"A signal that came did not fit, and was skipped. {error}"
                    logger.error("Session %r skips a signal %r. %s", root.session, name, error)
                else:
                    await self.finish(call, "ok", msgspec.json.encode(signal.payload).decode())
                    return True
            async with root.memo.setdefault(SignalStep, asyncio.Lock()):
                if root.held:
                    await root.record()
                unread = [it for it in root.state.unread_signals.values() if it.name == name]
                # One that was given back is later in the log than those that it came before.
                unread = [it for it in unread if it.id.endswith(_AGAIN)] + unread
                if not (first := next((it for it in unread if it.at <= until), None)):
                    return False
                await root.record(SignalTaken(first.id, own))


class QuestionStep(WaitStep):
    kind = "question"

    async def take_what_has_come(self, call: CallState, until: float) -> bool:
        if not (call.approvals and (decision := call.approvals[-1].decision)):
            return False
        if not decision.approved:
            why = decision.reason or "The question was declined."
            await self.finish(call, "rejected", why, decision.by)
            return True
        text = text_of(decision.answer or ())
        try:
            read_reply(text, self.shape.convert, self.shape.schema)
        except ToolError as error:  # The type's own validator has refused what its schema allows.
            self.reason = f"The last answer did not fit. {error}"
            return False
        await self.finish(call, "ok", text, decision.by)
        return True


def _is_skipped(call: CallState) -> bool:
    """`crash_test` turns a wait down, and its time then counts as having passed."""
    return any(it.decision and not it.decision.approved for it in call.approvals)


async def _opened(replay: Replay, key: str, name: str, shown: dict[str, Any]) -> CallState:
    if key not in replay.progress.keyed:
        id, call = CallId(f"call_{new_id()}"), ToolCall("", name, shown)
        await replay.turn.record(CallAsked(id, call, key, replay.parent, ()))
    return replay.progress.keyed[key]


async def _wait(
    replay: Replay,
    call: CallState,
    kind: WaitKind,
    arguments: dict[str, Any],
    until: float | None = None,
    reason: str = "",
) -> None:
    """Raise `Parked` for a request of this call, which is logged unless it is open already."""
    turn, now = replay.turn, time.time()
    root = turn.lineage[-1]
    if not root.caller.can_wait:
        raise ConfigError(
            f"The workflow {turn.config.name!r} must wait ({call.call.name}: {kind}), and this "
            "run has no session to wait in. Give the workflow a store, and pass session=."
        )
    known = call.approvals[-1:] if kind != "outcome" else replay.progress.approvals.values()
    for each in known:
        request = each.asked.request
        if each.open and request.call_id == call.id and until in (None, request.expires_at):
            raise Parked((request,))
    request = Pending(
        id=new_id(),
        session=root.session,
        call_id=call.id,
        tool=call.call.name,
        arguments=arguments,
        principal=turn.principal.id if turn.principal else None,
        asked_at=now,
        expires_at=until or now + CENTURY,
        kind=kind,
        reason=reason,
        agent=turn.config.name,
    )
    await announce(turn, [ApprovalAsked(request, call.id)])
    raise Parked((request,))
