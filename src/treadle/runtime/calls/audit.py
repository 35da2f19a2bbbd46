"""The audit trail's records. Each goes out before the log has what it tells, so none is lost."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from treadle.concurrency.callbacks import notify, resolved
from treadle.errors import StoreError
from treadle.runtime.calls.checks import Job
from treadle.runtime.runtime import Runtime
from treadle.sessions.log import Log
from treadle.tools.redaction import redacted, scrubbed
from treadle.tools.results import clip
from treadle.types import AuditRecord, CallResolved, CallStarted, Text
from treadle.types.events import Outcome
from treadle.types.messages import text_of


async def audit(
    job: Job,
    outcome: Outcome | Literal["started"],
    reason: str = "",
    duration: float = 0.0,
    settled_by: str | None = None,
) -> None:
    turn, call = job.turn, job.call
    logged = call.started.arguments if call.started else call.call.arguments
    arguments = getattr(job, "plain", logged)
    shown = arguments and shown_as(arguments, job.redact)
    reason = scrubbed(clip(reason, 2000), arguments, shown)
    decisions = [asked.decision for asked in call.approvals if asked.asked.binding]
    root = turn.lineage[-1]
    stopped_by = root.state.dismissed.get(root.progress.input.id) if outcome == "not_run" else None
    record = AuditRecord(
        time=time.time(),
        surface=root.progress.input.options.surface,
        agent=turn.config.name,
        principal=turn.principal.id if turn.principal else None,
        session=turn.session,
        call_id=call.id,
        tool=call.call.name,
        arguments=shown,
        outcome=outcome,
        reason=reason,
        approver=decisions[-1].by if decisions and decisions[-1] else None,
        duration=duration,
        requested=shown_as(call.requested.arguments or {}, job.redact) if call.requested else None,
        settled_by=call.resolved.by if call.resolved else settled_by or stopped_by or None,
    )
    if outcome != "started" or not job.tool or job.tool.read_only:
        return await notify(job.auditors, record)
    try:
        for auditor in job.auditors:
            await resolved(auditor(record))
    except Exception as error:  # As when the log cannot be written, the turn stays where it is.
        raise StoreError(
            f"The audit record of {record.tool} could not be written ({type(error).__name__}), so "
            "that call was not run. Mend the audit trail, and resume the session."
        ) from error


async def audit_deletion(runtime: Runtime, log: Log, by: str) -> None:
    """End the trail of each call that waits in a session which is being deleted."""
    try:
        state = await log.refresh()
    except StoreError:
        return  # A damaged log can be deleted too.
    approvals = {id: kept.approval for id, kept in state.kept.items()}
    for call in state.turn.open.values() if state.turn else ():
        approvals |= {id: state.turns[-1].approvals[id] for id in call.awaiting}
    for id, approval in approvals.items():
        request = approval.asked.request
        own = state.input_behind(id).agent == runtime.config.name
        # A sub-agent's request is audited with the session that takes its decision.
        if own and request.kind == "approval" and request.session == log.id:
            shown = CallStarted(request.call_id, request.tool, request.arguments, redact=())
            ending = CallResolved(request.call_id, (Text("Its session was deleted."),), by, False)
            await audit_ending(runtime.named(request.agent), log, shown, ending, "delete")


async def audit_ending(
    runtime: Runtime, log: Log, call: CallStarted, ending: CallResolved, surface: str
) -> None:
    """Record how someone has ended a call from outside its turn."""
    record = AuditRecord(
        time=ending.at,
        surface=surface,
        agent=runtime.config.name,
        principal=log.state.started.owner if log.state.started else None,
        session=log.id,
        call_id=call.call_id,
        tool=call.name,
        arguments=shown_arguments(runtime, call),
        outcome=ending.outcome,
        reason=clip(text_of(ending.content), 2000),
        approver=None,
        duration=0.0,
        settled_by=ending.by or None,
    )
    await notify(runtime.hooks.on_audit, record)


def shown_arguments(runtime: Runtime, call: CallStarted) -> dict[str, Any]:
    tool = runtime.reachable_tool(call.name)
    return shown_as(call.arguments, tool.redact if tool and call.redact is None else call.redact)


def shown_as(arguments: dict[str, Any], secret: Sequence[str] | None) -> dict[str, Any]:
    """With nothing to say which fields are secret, all of them are."""
    return redacted(arguments, tuple(arguments) if secret is None else secret)
