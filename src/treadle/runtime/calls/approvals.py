"""Asking a person, and parking a call until someone answers."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

import msgspec

from treadle.concurrency.callbacks import notify
from treadle.concurrency.tasks import Bell
from treadle.errors import ApprovalClosed, ConfigError, ToolError, logger
from treadle.runtime.calls.audit import shown_as
from treadle.runtime.calls.checks import Job, Refusal
from treadle.runtime.config import Approver
from treadle.runtime.turn.turn import Turn
from treadle.sessions import SessionState
from treadle.sessions.effects import child_session
from treadle.sessions.state import CallState
from treadle.tools import Tool
from treadle.tools.calling import call_maybe_async
from treadle.tools.checking import Checker
from treadle.tools.redaction import for_approver, redacted, scrubbed
from treadle.tools.results import clip, to_content
from treadle.types import ApprovalAsked, ApprovalDecided, CallId, CallParked, Event, Pending
from treadle.types.data import encodable, new_id
from treadle.types.events import WaitKind
from treadle.types.messages import text_of

EXPIRED = "The request for approval expired, so the call was not run."
_ANSWERED = ("answer", "question")
_YES_OR_NO = {"yes": True, "y": True, "no": False, "n": False}
CENTURY = 100 * 365 * 24 * 3600  # JSON cannot hold infinity.


async def gate(
    job: Job, tool: Tool, reason: str, repeats: tuple[CallId, ...]
) -> ApprovalAsked | None:
    """Let the call pass, refuse it, or give the request that it must wait for."""
    turn = job.turn
    own = [request for request in job.call.approvals if request.asked.binding]
    if not own and not reason:
        return None
    signed = (job.call.id, turn.principal and turn.principal.id, tool.name, job.plain)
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
        if decision and (request.asked.binding == binding or decision.arguments) and informed:
            return None
    root = turn.lineage[-1]
    if not (root.caller.can_wait or root.caller.approver):
        raise Refusal("denied", f"{reason} Nobody can approve it in this run, so it was not run.")
    reason = reason or "Its arguments have changed since it was approved."
    return ApprovalAsked(await _worded(job, tool, reason), job.call.id, binding, repeats)


def has_expired(call: CallState) -> bool:
    last = call.approvals[-1] if call.approvals else None
    if not last or last.asked.request.kind != "approval":
        return False
    return last.expired and (not last.decision or last.decision.approved)


async def ask(turn: Turn, asks: Sequence[ApprovalAsked]) -> None:
    """Log requests together, and put whatever is open to an approver who is at hand."""
    if asks:
        await announce(turn, asks)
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


async def park(job: Job, tool: Tool, requests: Sequence[Pending]) -> None:
    """Park a started call on the requests of its own calls or, with none, on a client's answer."""
    turn = job.turn
    if not requests and tool.on_message == "answer":
        requests = [_request(job, tool, "question", "The user's next message is the answer.")]
    requests = requests or [_request(job, tool, "answer", "The client runs this tool.")]
    known = turn.progress.approvals
    asks = [ApprovalAsked(request, job.call.id) for request in requests if request.id not in known]
    await announce(turn, asks, CallParked(job.call.id, tuple(request.id for request in requests)))


def decision(
    decided: ApprovalDecided, state: SessionState, passed_down: bool = False
) -> list[Event]:
    """The decision, if its request is open to it. One that is `passed_down` is a parent's."""
    kept = state.kept.get(decided.request_id)
    request = kept.approval if kept else state.turn and state.turn.approvals.get(decided.request_id)
    if not request:
        problem = "is closed, or is not of this session"
    elif request.decision:
        problem = f"was already decided by {request.decision.by}"
    elif request.expired:
        problem = "has expired"
    elif request.answered_by:
        problem = "was answered by a message"
    elif state.turn and state.turn.stop and not kept:
        problem = f"was {state.turn.stop}"
    elif not (request.asked.request.asks_someone or passed_down):
        problem = "waits for no decision"
    elif decided.approved and (request.asked.request.kind in _ANSWERED) != bool(decided.answer):
        problem = "takes an approval" if decided.answer else "takes an answer"
    elif decided.arguments and not (decided.approved and request.asked.request.kind == "approval"):
        problem = "cannot have its arguments changed by this decision"
    elif decided.keep and not request.asked.request.replaces:
        problem = "is not for a changed step, so there is no logged result to keep"
    else:
        if decided.answer and request.asked.request.kind == "question":
            check_reply(request.asked.request, decided.answer)
        return [decided, kept.as_input()] if kept else [decided]
    raise ApprovalClosed(f"The request {decided.request_id!r} {problem}.")


def check_reply(request: Pending, reply: Any) -> None:
    """Refuse an answer, a resolution or a signal that does not fit what a workflow waits for."""
    if schema := request.arguments.get("schema"):
        check = Checker(schema).check
        try:
            check(reply) if request.kind == "signal" else read_reply(text_of(reply), check, schema)
        except ToolError as error:
            advice = f"{error}{' Write true or false.' * (schema.get('type') == 'boolean')}"
            raise ConfigError(f"This does not fit what the workflow waits for. {advice}") from None


def read_reply(text: str, convert: Callable[[Any], Any], schema: dict[str, Any]) -> Any:
    """What someone has handed in is logged as text, which may be JSON or a plain string."""
    if schema.get("type") == "string":
        return convert(text)
    try:
        return convert(msgspec.json.decode(text))
    except msgspec.DecodeError:
        kinds = [it.get("type") for it in schema.get("anyOf", [schema])]
        is_yes_or_no = "boolean" in kinds and "string" not in kinds
        return convert(_YES_OR_NO.get(text.strip().lower(), text) if is_yes_or_no else text)
    except ToolError:
        with suppress(ToolError):  # "42" may be meant for `str | None`.
            return convert(text)
        raise


async def announce(turn: Turn, asks: Sequence[ApprovalAsked], *after: CallParked) -> None:
    await turn.record(*asks, *after, durable=True)
    if not turn.caller.parent:  # A sub-agent's requests are announced by the root.
        for asked in asks:
            if asked.request.asks_someone:  # A listener may post it where anyone can read it.
                await notify(turn.runtime.hooks.on_approval, replace(asked.request, unmasked=None))


async def _worded(job: Job, tool: Tool, reason: str) -> Pending:
    """A request for approval, with all that a person needs to judge it."""
    request, shown = _request(job, tool, "approval", reason), for_approver(job.plain, tool.redact)
    unmasked = {name: it for name, it in shown.items() if it != request.arguments[name]}
    try:
        summary = encodable(clip(await tool.summarise(shown, job.context), 500))
    except Exception:
        logger.exception("The summary of %s failed, so its request has none", tool.name)
        summary = ""
    task = clip(scrubbed(_task(job.turn), job.plain, request.arguments), 2000)
    return replace(request, summary=summary, task=task, unmasked=unmasked or None)


def _task(turn: Turn) -> str:
    """The argument of the call that runs a sub-agent, as an audit record has it."""
    parent = turn.caller.parent
    for it in parent.progress.open.values() if parent else ():
        if parent and it.started and child_session(it.id) == turn.session:
            tool = parent.find(it.call.name)
            shown = shown_as(it.started.arguments, tool.redact if tool else it.started.redact)
            return text_of(to_content(shown.get("task", shown)))
    return ""


def _request(job: Job, tool: Tool, kind: WaitKind, reason: str) -> Pending:
    turn, now = job.turn, time.time()
    # Only a call that the model of the topmost turn has made can be run by a later turn.
    can_keep = (
        not (turn.caller.parent or job.call.asked or job.call.started) and turn.progress.replies
    )
    ways = {"question": "answer", "approval": "keep" if can_keep else ""}
    return Pending(
        id=new_id(),
        session=turn.lineage[-1].session,
        call_id=job.call.id,
        tool=tool.name,
        arguments=redacted(job.plain, tool.redact) if kind == "approval" else job.plain,
        principal=turn.principal.id if turn.principal else None,
        asked_at=now,
        expires_at=now + min(turn.config.approval_ttl, CENTURY),
        kind=kind,
        reason=reason,
        agent=turn.config.name,
        replaces=job.terms.replaces,
        on_message=tool.on_message if tool.on_message == ways.get(kind) else "withdraw",
    )
