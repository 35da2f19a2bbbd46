"""The audit trail's records. Each goes out before the log has what it tells, so none is lost."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from treadle.concurrency.callbacks import notify
from treadle.runtime.calls.checks import Job
from treadle.runtime.runtime import Runtime
from treadle.tools.redaction import redacted, scrubbed
from treadle.tools.results import clip
from treadle.types import AuditRecord, CallStarted
from treadle.types.events import Outcome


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
    await notify(job.auditors, record)


def shown_arguments(runtime: Runtime, call: CallStarted) -> dict[str, Any]:
    tool = runtime.reachable_tool(call.name)
    return shown_as(call.arguments, tool.redact if tool and call.redact is None else call.redact)


def shown_as(arguments: dict[str, Any], secret: Sequence[str] | None) -> dict[str, Any]:
    """With nothing to say which fields are secret, all of them are."""
    return redacted(arguments, tuple(arguments) if secret is None else secret)
