"""The one path that every call takes.

find → scope → parse → validate → policy → repeats → rate limit → approval → audit, log start →
run (with time-out) → redact, cap → audit, log result
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import takewhile
from typing import Any

from treadle.concurrency.deadline import Deadline
from treadle.concurrency.threads import without_caller
from treadle.errors import OutcomeUnknown, SessionBusy, StoreError, ToolError
from treadle.runtime import approvals, checks
from treadle.runtime.audit import audit, is_audited
from treadle.runtime.checks import Job, Refusal
from treadle.runtime.config import DEFAULT_TOOL_TIMEOUT
from treadle.runtime.core import Delegate
from treadle.runtime.host import Call, logger
from treadle.runtime.outcomes import finish
from treadle.runtime.recovery import cut_short, hand_in_late, recover
from treadle.runtime.repeats import Repeats, find_repeats, is_mistake
from treadle.runtime.turn import Turn
from treadle.sessions.effects import EffectRecord
from treadle.sessions.state import CallState
from treadle.tools.base import Parked
from treadle.types import ApprovalAsked, CallStarted


async def run_calls(turn: Turn) -> tuple[str, ...]:
    """Run the last reply's calls in order. Return the requests that the turn must wait for."""
    progress = turn.progress
    while progress.calls and not progress.stop:
        waiting = [call for call in progress.calls.values() if not call.finished]
        group = waiting if len(waiting) == 1 else _side_by_side(turn, waiting)
        asks = [await _advance(turn, group[0])] if len(group) == 1 else await _together(turn, group)
        if not progress.calls or progress.stop or all(call.finished for call in group):
            continue
        asks += [await _look_ahead(turn, call) for call in waiting[len(group) :]]
        await approvals.ask(turn, [ask for ask in asks if ask])
        if all(progress.waits_for(call.awaiting) for call in group if not call.finished):
            return tuple(request.id for request in progress.pending)
    return ()


async def _admit(turn: Turn, call: CallState, *, only_if_gated: bool = False) -> Job:
    """Every check before a call may start. One that fails raises `Refusal`."""
    tool = checks.find(turn, call)
    checks.scope(turn, tool)  # Ahead of validation, whose corrections would describe the tool.
    job = checks.validate(turn, call, tool, checks.parse(call))
    await checks.policy(turn, job)
    reason = await approvals.why_needed(job)
    if tool.once_per:
        job.effect = await checks.effect(job)
    record = EffectRecord(turn.shared_store, job.effect) if job.effect else None
    repeats = await _repeats(turn, job, record)
    if reason or repeats.calls or not only_if_gated:
        await checks.rate_limit(turn, job)
    while True:
        if reason or repeats.calls or call.requests:
            job.ask = approvals.gate(turn, job, repeats.reason or reason, repeats.calls)
        if job.ask or only_if_gated or not record or await record.add(call.id):
            return job
        repeats = await _repeats(turn, job, record)  # Another call got to the record first.


async def _repeats(turn: Turn, job: Job, record: EffectRecord | None) -> Repeats:
    call = job.call
    if job.tool.read_only:
        return Repeats()
    others = [id for id in await record.calls() if id != call.id] if record else []
    repeats = find_repeats(turn, job.tool, checks.parse(call), job.plain, job.effect, others)
    if repeats.key and not call.started:
        job.context.idempotency_key = repeats.key
    return repeats


async def _advance(turn: Turn, call: CallState) -> ApprovalAsked | None:
    """Take a call as far as it can go. Return the request that it needs next, if any."""
    if call.awaiting and turn.progress.waits_for(call.awaiting):
        return None
    if call.started and await recover(turn, call):
        return None
    try:
        job = await _admit(turn, call)
    except Refusal as refusal:
        if call.started:
            await cut_short(turn, call, f"it may not go on ({refusal})")
        else:
            await finish(turn, call, refusal.outcome, str(refusal))
        return None
    if not job.ask:
        await _run(turn, job)
    return job.ask


async def _run(turn: Turn, job: Job) -> None:
    call, tool, context = job.call, job.tool, job.context
    if not call.started:
        turn.unentered.add(call.id)
    key = None if context.idempotency_key == call.id else context.idempotency_key
    if is_audited(turn):
        await audit(turn, call, "started", arguments=job.plain)
    started = CallStarted(call.id, tool.name, job.plain, key, tool.read_only, job.effect)
    await turn.record(started, durable=not tool.read_only)
    if turn.progress.stop:
        return
    body: Callable[[], Awaitable[Any]] = partial(tool.execute, job.arguments, context)
    for hook in reversed(turn.hooks.around_call):
        body = partial(hook, Call(tool, job.arguments, context), body)
    seconds = turn.config.tool_timeout if tool.timeout is None else tool.timeout
    if seconds not in (None, math.inf) and (tool.timeout or seconds != DEFAULT_TOOL_TIMEOUT):
        body = partial(without_caller, body)  # A chosen time-out must free `run_sync` too.
    deadline = Deadline(turn.loop, math.inf if seconds is None else seconds)
    began = time.perf_counter()
    turn.unentered.discard(call.id)
    turn.running[call.id] = tool
    try:
        with deadline:
            value = await body()
    except Parked as parked:
        return await approvals.park(turn, job, parked.requests)
    except (Exception, asyncio.CancelledError) as error:
        # Its clean-up may turn a cancel into another error, and it may leak one of its own.
        if turn.is_cancelled:
            raise asyncio.CancelledError from error
        if isinstance(error, StoreError) and isinstance(tool, Delegate):
            raise  # A sub-agent that cannot write its log is in an unknown state.
        duration = time.perf_counter() - began
        if deadline.expired:
            return await cut_short(turn, call, f"it timed out after {seconds} s", duration=duration)
        return await _failed(turn, job, error, duration)
    try:
        await finish(turn, call, "ok", value, duration=time.perf_counter() - began)
    except SessionBusy:
        await hand_in_late(turn, call, value)
        raise
    if turn.is_cancelled:  # It swallowed a cancel, and finished.
        raise asyncio.CancelledError


async def _failed(turn: Turn, job: Job, error: BaseException, duration: float) -> None:
    """Of all errors, only a plain `ToolError` says what came of a side effect."""
    call, tool, text = job.call, job.tool, str(error) if isinstance(error, ToolError) else ""
    if isinstance(error, ToolError) and not isinstance(error, OutcomeUnknown):
        return await finish(turn, call, error.outcome, text, duration=duration)
    if not isinstance(error, ToolError):
        logger.error("The tool %s failed", tool.name, exc_info=error)
    text = text or f"The tool failed with {type(error).__name__}."  # Its text may hold secrets.
    if tool.read_only and (not isinstance(error, OutcomeUnknown) or is_mistake(error)):
        return await finish(turn, call, "error", text, duration=duration)
    await cut_short(turn, call, text.rstrip("."), error=error, duration=duration)


def _side_by_side(turn: Turn, calls: list[CallState]) -> list[CallState]:
    """The first call, with those after it that may run at the same time."""

    def read_only(call: CallState) -> bool:
        tool = turn.find(call.call.name)
        return bool(tool and tool.read_only)

    if turn.config.parallel_tools:
        # What a crash cut short comes first, since the others may be repeats of it.
        return [call for call in calls if call.started and not call.requests] or calls
    return list(takewhile(read_only, calls)) or calls[:1]


async def _together(turn: Turn, calls: list[CallState]) -> list[ApprovalAsked | None]:
    # With return_exceptions, none of them outlives this, whichever fails or is cancelled.
    done = await asyncio.gather(*(_advance(turn, call) for call in calls), return_exceptions=True)
    asks = []
    for outcome in done:
        if isinstance(outcome, BaseException):
            raise outcome
        asks.append(outcome)
    return asks


async def _look_ahead(turn: Turn, call: CallState) -> ApprovalAsked | None:
    """The request that a later call will need, so that all are asked together."""
    if call.requests or call.started:
        return None
    try:
        return (await _admit(turn, call, only_if_gated=True)).ask
    except Refusal:
        return None  # It is judged again when its turn comes.
