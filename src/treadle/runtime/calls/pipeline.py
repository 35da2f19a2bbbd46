"""The steps that every call takes, in order.

find → scope → parse → validate → policy → repeats → rate limit → approval → audit, log start →
run (with time-out) → check result → redact, cap → audit, log result
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import takewhile
from typing import Any, cast

from treadle.concurrency.tasks import Deadline, LoopTask
from treadle.concurrency.threads import without_caller
from treadle.errors import Blocked, OutcomeUnknown, SessionBusy, StoreError, ToolError, logger
from treadle.runtime.calls import approvals, checks
from treadle.runtime.calls.audit import audit
from treadle.runtime.calls.checks import NO_TERMS, Job, Refusal, StepTerms, may_repeat
from treadle.runtime.calls.finish import finish, withhold
from treadle.runtime.calls.hosted import HostedMCPCall
from treadle.runtime.calls.recovery import CRASH, cut_short, hand_in_late, recover
from treadle.runtime.calls.repeats import Repeats, duplicates, find_repeats, is_mistake
from treadle.runtime.config import DEFAULT_TOOL_TIMEOUT
from treadle.runtime.hooks import Call
from treadle.runtime.turn.guardrails import checked_result
from treadle.runtime.turn.turn import Turn
from treadle.sessions.effects import EffectRecord
from treadle.sessions.state import CallState, TurnState
from treadle.tools.base import Parked, Tool
from treadle.tools.plain import jsonable
from treadle.types import CallId, ToolCall
from treadle.types.data import new_id
from treadle.types.events import ApprovalAsked, CallAsked, CallFinished, CallStarted, Replied
from treadle.types.messages import HOSTED

WITHDRAW = "withdraw_request"
_KEPT = (
    "This call has not run yet. It waits for a person's approval, as request {}, and you will be "
    f"told its outcome. Do not ask again. If it is no longer wanted, call {WITHDRAW}."
)
_DUPLICATE = (
    "This call was not run, because it is identical to an earlier one in the same reply. If you "
    "mean it to happen twice, make it again."
)
_NO_REPEATS = Repeats()


class Pipeline:
    """Runs one turn's calls, and knows which of them this process has in flight."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.agent = ""
        """Whose turn it is in the log. After a handoff, another pipeline takes the turn on."""
        self.since: float | None = None
        """When the turn's time began, if that was before a handoff."""
        self.task: LoopTask | None = None
        """The task of the turn's driver."""
        self.tools: dict[CallId, Tool] = {}
        """The tools of open calls that code has made, which need not be the agent's own."""
        self._asking = asyncio.Lock()
        self._entered: dict[CallId, Job] = {}
        """The calls whose body has begun here, and which have no result yet."""
        self._unentered: set[CallId] = set()
        """Those that are being logged as started, whose body has not begun."""
        self._ready: Job | None = None
        """The call whose start was logged with its reply, and whose body is next."""
        self._blocked: Blocked | None = None
        """It ends the turn, even if a script catches it."""
        turn.pipeline = self

    async def log_reply(self, replied: Replied) -> None:
        """Log a reply. If it has one call, which may start at once, log that start with it."""
        turn = self.turn
        if len(replied.call_ids) == 1 and not turn.progress.stop:
            job = self._job(CallState(replied.call_ids[0], replied.reply.tool_calls[0]))
            if (tool := job.tool) and await _passes_at_once(job, tool):
                await turn.record(replied, self._starting(job, tool), durable=not tool.read_only)
                job.call, self._ready = turn.progress.open[job.call.id], job
                return
        await turn.record(replied)

    async def run_asked(self) -> None:
        """Run the calls of the last reply or of the input, in order. Raise `Parked` to wait."""
        progress = self.turn.progress
        if (ready := self._ready) and ready.tool:
            self._ready = None
            await self._run(ready, ready.tool)
        if len(progress.calls) > 1:
            for job in duplicates(map(self._job, progress.calls.values())):
                await finish(job, "denied", _DUPLICATE)
        while progress.calls and not progress.stop:
            waiting = [self._job(call) for call in progress.calls.values() if not call.finished]
            group = waiting if len(waiting) == 1 else self._side_by_side(waiting)
            asks = [await self._advance(group[0])] if len(group) == 1 else await self._all(group)
            if not progress.calls or progress.stop or all(job.call.finished for job in group):
                continue
            asks += [await _look_ahead(job) for job in waiting if job not in group]
            await approvals.ask(self.turn, [ask for ask in asks if ask])
            blocked = [job.call for job in group if not job.call.finished]
            if all(progress.waits_for(call.awaiting) for call in blocked):
                raise _parked(progress, blocked)

    async def make(
        self,
        tool: Tool | str,
        arguments: dict[str, Any],
        key: str,
        parent: CallId | None,
        terms: StepTerms = NO_TERMS,
    ) -> CallFinished:
        """Run a call that code asks for, or give its logged result. See `Turn.call`."""
        progress, name = self.turn.progress, tool if isinstance(tool, str) else tool.name
        own = None if isinstance(tool, str) else tool
        if not (call := progress.keyed.get(key)):
            written = ToolCall("", name, jsonable(arguments))
            redact = tuple(own.redact) if own else None
            asked = CallAsked(CallId(f"call_{new_id()}"), written, key, parent, redact)
            call = CallState(asked.call_id, written, asked=asked)
        while not call.finished:
            if self._blocked:
                raise self._blocked
            if progress.stop:
                raise asyncio.CancelledError
            if own:
                self.tools[call.id] = own
            job = self._job(call, terms)
            ask = await self._advance(job)
            if job.held or (call := job.call).finished:
                self.tools.pop(call.id, None)
                return job.held or cast(CallFinished, call.finished)
            async with self._asking:  # An approver who is at hand is asked each request once.
                await approvals.ask(self.turn, [ask] if ask else [])
            if progress.waits_for(call.awaiting):
                raise _parked(progress, [call])
        return call.finished

    async def close(self, why: str, parent: CallId | None = None) -> None:
        """Give each open call a true result and run none: all, or those that `parent` made."""
        if self.turn.held:
            await self.turn.record()
        for call in list(self.turn.progress.open.values()):
            if _parent(call) == parent and not call.finished:
                await self.close_call(call, why)

    async def close_call(self, call: CallState, why: str) -> None:
        if call.started:
            await self.close(why, call.id)
        job = self._entered.get(call.id) or self._job(call)
        if kept := [it for it in self.turn.state.kept.values() if it.call is call]:
            await self.turn.reveal(WITHDRAW)
            await finish(job, "waiting", _KEPT.format(kept[0].approval.asked.request.id))
        elif not call.started and approvals.has_expired(call):
            await finish(job, "expired", approvals.EXPIRED)
        elif not call.started or call.id in self._unentered:
            await finish(job, "not_run", f"This call was not run: {why}.")
        else:
            await cut_short(job, why if call.id in self._entered or call.parked else CRASH)

    def _job(self, call: CallState, terms: StepTerms = NO_TERMS) -> Job:
        if HOSTED in (call.call.state or ()):
            return Job(self.turn, call, HostedMCPCall(self.turn, call.call), terms)
        tool = self.tools.get(call.id) or self.turn.find(call.call.name)
        return Job(self.turn, call, tool, terms)

    async def _advance(self, job: Job) -> ApprovalAsked | None:
        """Take a call as far as it can go. Return the request that it needs next, if any."""
        call = job.call
        if call.awaiting and self.turn.progress.waits_for(call.awaiting):
            return None
        if call.started and await recover(job):
            return None
        try:
            tool = checks.find(job)
            ask = await _admit(job, tool)
        except Refusal as refusal:
            if call.started:
                await self.close("its caller may not go on", call.id)
                await cut_short(job, f"it may not go on ({refusal})")
            else:
                await finish(job, refusal.outcome, str(refusal))
            return None
        if not ask:
            started = self._starting(job, tool)
            if job.auditors:
                await audit(job, "started")
            await job.record(started, durable=not tool.read_only)
            await self._run(job, tool)
        elif call.asked and not call.asked.seq:
            await job.record()
        return ask

    def _starting(self, job: Job, tool: Tool) -> CallStarted:
        """The event that must be in the log before the call's body runs."""
        id, context = job.call.id, job.context
        if not job.call.started:
            self._unentered.add(id)
        key = None if context.idempotency_key == id else context.idempotency_key
        redact = job.call.asked.redact if job.call.asked else None
        return CallStarted(id, tool.name, job.plain, key, tool.read_only, job.effect, redact)

    async def _run(self, job: Job, tool: Tool) -> None:
        turn, id, context = self.turn, job.call.id, job.context
        if turn.progress.stop:
            return
        body: Callable[[], Awaitable[Any]] = partial(tool.execute, job.arguments, context)
        ends: list[BaseException | None] = []  # How the tool itself ended, whatever a hook raises.
        if turn.hooks.around_call:
            body = partial(_noting_end, ends, body)
            for hook in reversed(turn.hooks.around_call):
                body = partial(hook, Call(tool, job.arguments, context), body)
        seconds = turn.config.tool_timeout if tool.timeout is None else tool.timeout
        if seconds not in (None, math.inf) and (tool.timeout or seconds != DEFAULT_TOOL_TIMEOUT):
            body = partial(without_caller, body)  # A chosen time-out must free `run_sync` too.
        deadline = Deadline(asyncio.get_running_loop(), math.inf if seconds is None else seconds)
        self._unentered.discard(id)
        self._entered[id], began = job, time.perf_counter()
        value, checking = None, False
        failure: BaseException | None = None
        try:
            with deadline:
                value = await body()
                if turn.config.check_result:
                    checking = True
                    value = await checked_result(turn, Call(tool, job.arguments, context), value)
        except Parked as parked:
            return await approvals.park(job, tool, parked.requests)
        except (Exception, asyncio.CancelledError) as error:
            # A tool's clean-up may turn a cancel into another error, or leak a cancel of its own.
            if self._is_cancelled:
                raise asyncio.CancelledError from error
            if isinstance(error, StoreError) and tool.composite:
                raise  # A sub-agent or a script that cannot write its log is in an unknown state.
            failure = error
        duration = time.perf_counter() - began
        if turn.progress.keyed and any(_parent(it) == id for it in turn.progress.open.values()):
            await self.close("its caller has ended", id)
        from_guard = checking or (turn.hooks.around_call and failure not in ends)
        if isinstance(failure, Blocked) and from_guard:  # A tool's own is of an agent that it ran.
            self._blocked = failure
            failure = (not checking and ends and ends[-1]) or ToolError("A check has blocked it.")
        # A hook's other errors leave the outcome open: it may have been committing the tool's work.
        refused = isinstance(failure, ToolError) and not isinstance(failure, OutcomeUnknown)
        if failure and (checking or (refused and ends and ends[-1] is None)):
            await withhold(job, tool, failure, duration)
        elif failure and deadline.expired:
            await cut_short(job, f"it timed out after {seconds} s", duration=duration)
        elif failure:
            await _fail(job, tool, failure, duration)
        else:
            try:
                await finish(job, "ok", value, duration=duration)
            except SessionBusy:
                await hand_in_late(job, tool, value)
                raise
        del self._entered[id]
        if self._is_cancelled:  # The tool swallowed a cancel, and finished.
            raise asyncio.CancelledError
        if self._blocked:
            raise self._blocked

    @property
    def _is_cancelled(self) -> bool:
        """Whether the task that awaits the driver has been cancelled, even if a tool hid that."""
        return bool(self.task and self.task.awaiter_is_cancelled)

    def _side_by_side(self, jobs: list[Job]) -> list[Job]:
        """The first call, with those after it that may run at the same time."""
        if self.turn.config.parallel_tools:
            # What a crash cut short comes first, since the others may be repeats of it.
            return [job for job in jobs if job.call.started and not job.call.awaiting] or jobs
        return list(takewhile(lambda job: job.tool and job.tool.read_only, jobs)) or jobs[:1]

    async def _all(self, jobs: list[Job]) -> list[ApprovalAsked | None]:
        # With return_exceptions, none of them outlives this, whichever fails or is cancelled.
        asks = []
        for done in await asyncio.gather(*map(self._advance, jobs), return_exceptions=True):
            if isinstance(done, BaseException):
                raise done
            asks.append(done)
        return asks


async def _noting_end(ends: list[BaseException | None], body: Callable[[], Awaitable[Any]]) -> Any:
    try:
        value = await body()
    except BaseException as error:
        ends.append(error)
        raise
    ends.append(None)
    return value


def _parked(progress: TurnState, calls: list[CallState]) -> Parked:
    return Parked(tuple(progress.approvals[id].asked.request for it in calls for id in it.awaiting))


def _parent(call: CallState) -> CallId | None:
    return call.asked.parent if call.asked else None


async def _admit(job: Job, tool: Tool, *, only_if_gated: bool = False) -> ApprovalAsked | None:
    """Every check before a call may start. It passes, needs a request, or raises `Refusal`."""
    checks.scope(job, tool)  # Ahead of validation, whose corrections would describe the tool.
    checks.validate(job, tool)
    await checks.policy(job, tool)
    for kept in job.turn.state.kept.values():
        if (kept.call.call.name, kept.call.call.arguments) == (tool.name, job.call.call.arguments):
            raise Refusal("denied", "An identical call is already waiting for approval.")
    reason, record = job.terms.reason or await checks.wants_approval(job, tool), None
    if tool.once_per:
        await checks.name_effect(job, tool)
        record = EffectRecord(job.turn.shared_store, job.effect)
    repeats = _NO_REPEATS
    if record or may_repeat(job.turn):
        repeats = await find_repeats(job, tool, await record.calls() if record else [])
    if reason or repeats.calls or not only_if_gated:
        await checks.rate_limit(job, tool)
    while True:
        if (reason or repeats.calls or job.call.approvals) and (
            ask := await approvals.gate(job, tool, repeats.reason or reason, repeats.calls)
        ):
            if job.auditors:
                await audit(job, "waiting", ask.request.reason)
            return ask
        if repeats.key and not job.call.started:
            job.context.idempotency_key = repeats.key
        if only_if_gated or not record or await record.add(job.call.id):
            return None
        repeats = await find_repeats(job, tool, await record.calls())  # Another got there first.


async def _passes_at_once(job: Job, tool: Tool) -> bool:
    """Admit a call whose reply is not logged yet, unless a check may wait or leave a trace."""
    runtime, lead = job.turn.runtime, job.turn.runtime.lead
    if tool.approval or tool.once_per or job.auditors or may_repeat(job.turn):
        return False
    if runtime.hooks.policy or runtime.config.rate_limits or (lead and lead.config.rate_limits):
        return False
    try:
        return not await _admit(job, tool)
    except Exception:
        return False  # It is judged again once its reply is in the log.


async def _look_ahead(job: Job) -> ApprovalAsked | None:
    """The request that a later call will need, so that all are asked together."""
    if job.call.approvals or job.call.started:
        return None
    try:
        return await _admit(job, checks.find(job), only_if_gated=True)
    except Refusal:
        return None  # It is judged again when its turn comes.


async def _fail(job: Job, tool: Tool, error: BaseException, duration: float) -> None:
    """Of all errors, only a plain `ToolError` says what came of a side effect."""
    text = str(error) if isinstance(error, ToolError) else ""
    if isinstance(error, ToolError) and not isinstance(error, OutcomeUnknown):
        return await finish(job, error.outcome, text, duration=duration)
    if not isinstance(error, ToolError):
        logger.error("The tool %s failed", tool.name, exc_info=error)
    text = text or f"The tool failed with {type(error).__name__}."  # Its text may hold secrets.
    if tool.read_only and (not isinstance(error, OutcomeUnknown) or is_mistake(error)):
        return await finish(job, "error", text, duration=duration)
    await cut_short(job, text.rstrip("."), error=error, duration=duration)
