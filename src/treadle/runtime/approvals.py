"""Asking a person, and parking a call until someone answers."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Literal

import msgspec

from treadle.concurrency.tasks import Bell
from treadle.errors import ApprovalClosed
from treadle.runtime.audit import audit, is_audited
from treadle.runtime.checks import Job, Refusal
from treadle.runtime.config import Approver
from treadle.runtime.host import logger, notify
from treadle.runtime.turn import Turn
from treadle.sessions import SessionState
from treadle.tools.calling import call_maybe_async
from treadle.tools.redaction import redacted
from treadle.types import ApprovalAsked, ApprovalDecided, CallId, CallParked, Pending
from treadle.types.data import encodable
from treadle.types.ids import new_id

EXPIRED = "The request for approval expired, so the call was not run."
_CENTURY = 100 * 365 * 24 * 3600  # JSON cannot hold infinity.


async def why_needed(job: Job) -> str:
    """Why the call's tool wants it approved, or nothing."""
    try:
        needed = await job.tool.needs_approval(job.arguments, job.context)
    except Exception:
        logger.exception("The approval test of %s failed, so a person is asked", job.tool.name)
        needed = True
    return f"{job.tool.name} needs approval." if needed else ""


def gate(turn: Turn, job: Job, reason: str, repeats: tuple[CallId, ...]) -> ApprovalAsked | None:
    """Let the call pass, refuse it, or give the request that it must wait for."""
    own = [request for request in job.call.requests if request.asked.binding]
    if not own and not reason:
        return None
    signed = (job.call.id, turn.principal and turn.principal.id, job.tool.name, job.plain)
    binding = sha256(msgspec.json.encode(signed, order="sorted")).hexdigest()
    if own:
        request, decision = own[-1], own[-1].decision
        if decision and not decision.approved:
            why = f": {decision.reason}" if decision.reason else "."
            raise Refusal("rejected", f"This call was rejected, and was not run{why}")
        if request.expired and not job.call.started:
            raise Refusal("expired", EXPIRED)
        # An approval covers only the repeats that its approver was told of.
        informed = set(repeats) <= set(request.asked.repeats)
        if decision and request.asked.binding == binding and informed:
            return None
    root = turn.lineage[-1]
    if not (root.caller.can_wait or root.caller.approver):
        raise Refusal("denied", f"{reason} Nobody can approve it in this run, so it was not run.")
    reason = reason or "Its arguments have changed since it was approved."
    return ApprovalAsked(_request(turn, job, "approval", reason), job.call.id, binding, repeats)


async def ask(turn: Turn, asks: Sequence[ApprovalAsked]) -> None:
    """Log requests together, and put whatever is open to an approver who is at hand."""
    if asks:
        for asked in asks if is_audited(turn) else ():
            await audit(turn, turn.progress.calls[asked.call_id], "waiting", asked.request.reason)
        await _announce(turn, asks)
    if turn.caller.parent or not (approver := turn.caller.approver):
        return
    for request in turn.progress.pending:
        if request.kind == "approval" and request in turn.progress.pending:
            await _ask_in_place(turn, approver, request)


async def _ask_in_place(turn: Turn, approver: Approver, request: Pending) -> None:
    """Wait for the approver, unless the request is decided elsewhere or withdrawn first."""
    asking, bell = asyncio.create_task(call_maybe_async(approver, request)), Bell()
    asking.add_done_callback(lambda _: bell.ring())
    try:
        with turn.log.channel.watch(bell.ring):
            while not asking.done():
                await bell.wait()
                await turn.log.refresh()
                if request not in turn.progress.pending:
                    return
    finally:
        if asking.cancel():
            await asyncio.wait([asking])
    try:
        verdict = asking.result()
    except Exception:
        logger.exception("The approver failed, so %s is rejected", request.tool)
        verdict = False
    reason = encodable(verdict) if isinstance(verdict, str) else ""
    decided = ApprovalDecided(request.id, verdict is True, "approver", reason)
    with suppress(ApprovalClosed):  # Someone else was quicker.
        await turn.log.append_if(partial(decision, decided))


async def park(turn: Turn, job: Job, requests: Sequence[Pending]) -> None:
    """Park a started call on a sub-agent's requests or, with none, on a client's answer."""
    requests = requests or [_request(turn, job, "answer", "The client runs this tool.")]
    known = turn.progress.requests
    asks = [ApprovalAsked(request, job.call.id) for request in requests if request.id not in known]
    await _announce(turn, asks, CallParked(job.call.id, tuple(request.id for request in requests)))


def decision(decided: ApprovalDecided, state: SessionState) -> list[ApprovalDecided]:
    """The decision, if its request is open to it."""
    request = state.turn and state.turn.requests.get(decided.request_id)
    if not request:
        problem = "is closed, or is not of this session"
    elif request.decision:
        problem = f"was already decided by {request.decision.by}"
    elif request.expired:
        problem = "has expired"
    elif state.turn and state.turn.stop:
        problem = f"was {state.turn.stop}"
    elif decided.approved and (request.asked.request.kind == "answer") != bool(decided.answer):
        problem = "takes an approval" if decided.answer else "takes the client's answer"
    else:
        return [decided]
    raise ApprovalClosed(f"The request {decided.request_id!r} {problem}.")


async def _announce(turn: Turn, asks: Sequence[ApprovalAsked], *after: CallParked) -> None:
    await turn.record(*asks, *after, durable=True)
    if not turn.caller.parent:  # A sub-agent's requests are announced by the root.
        for asked in asks:
            await notify(turn.hooks.on_approval, asked.request)


def _request(turn: Turn, job: Job, kind: Literal["approval", "answer"], reason: str) -> Pending:
    now = time.time()
    return Pending(
        id=new_id(),
        session=turn.lineage[-1].session,
        call_id=job.call.id,
        tool=job.tool.name,
        arguments=redacted(job.plain, job.tool.redact) if kind == "approval" else job.plain,
        principal=turn.principal.id if turn.principal else None,
        asked_at=now,
        expires_at=now + min(turn.config.approval_ttl, _CENTURY),
        kind=kind,
        reason=reason,
        agent=turn.config.name,
    )
