"""Telling the truth about calls that did not say how they ended."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

from treadle.errors import OutcomeUnknown, StoreError, ToolError, TreadleError, logger
from treadle.runtime.calls.checks import Job
from treadle.runtime.calls.finish import finish
from treadle.runtime.calls.repeats import guard_kind
from treadle.sessions.state import CallState
from treadle.tools import NOT_DONE, Tool
from treadle.tools.results import clip, to_content
from treadle.types import CallResolved, Text
from treadle.types.events import Outcome
from treadle.types.messages import text_of

CRASH = "the process stopped"
_RECONCILE_SECONDS = 30
_OVERRUN_SECONDS = 300
"""How long past its time-out a call may go on, in a thread or a process that was paused."""


async def recover(job: Job) -> bool:
    """Settle a call that was started earlier, or return `False` if it is to run again."""
    call, tool = job.call, job.tool
    if call.resolved and not (call.resolved.done or call.parked):
        return False
    if await _finish_as_told(job):
        return True
    if _awaits_client(call):
        await cut_short(job, "the client never answered")
        return True
    if call.parked or (tool and (tool.read_only or tool.idempotent or tool.composite)):
        return False  # The calls that it has made itself answer from the log.
    found = await _reconcile(job)
    if found is NOT_DONE and _has_stopped(job):
        return False
    await _conclude(job, CRASH, None if found is NOT_DONE else found)
    return True


async def cut_short(
    job: Job, why: str, *, error: BaseException | None = None, duration: float = 0.0
) -> None:
    """Give a started call the result that is known, without running it again."""
    if await _finish_as_told(job):
        return
    if tool := job.tool:
        try:
            await tool.withdraw(job.context)
        except StoreError:
            raise
        except Exception:
            logger.exception("Withdrawing a call of %s failed", tool.name)
    found = None if tool and tool.read_only else await _reconcile(job)
    idle = job.call.parked and not _awaits_client(job.call)  # It waits for a call of its own.
    stopped = idle or (tool and tool.composite) or (why == CRASH and _has_stopped(job))
    if found is NOT_DONE and not stopped:
        found = None  # Its thread or its request may still be under way.
    await _conclude(job, why, found, error, duration)


async def hand_in_late(job: Job, tool: Tool, value: Any) -> None:
    """A writer that was taken over can still say what its call returned, as anyone may."""
    if not tool.read_only:
        with suppress(TreadleError):
            content = (Text(clip(text_of(to_content(value, tool.redact_result)), 2000)),)
            resolved = CallResolved(job.call.id, content, "its first writer")
            await job.turn.log.append([resolved], durable=True)


def _has_stopped(job: Job) -> bool:
    """Whether a call of an earlier writer is over. One that only lost its lease may run on."""
    assert job.call.started
    if not job.turn.store.claims_expire:
        return True
    seconds = (job.tool and job.tool.timeout) or job.turn.config.tool_timeout or math.inf
    return time.time() > job.call.started.at + seconds + _OVERRUN_SECONDS


def _awaits_client(call: CallState) -> bool:
    last = call.approvals[-1].asked.request if call.parked and call.approvals else None
    return last is not None and last.kind in ("answer", "question") and last.call_id == call.id


async def _finish_as_told(job: Job) -> bool:
    """Use the result that a person or a client has handed in, if there is one."""
    call = job.call
    answer = call.approvals[-1].decision if _awaits_client(call) else None
    if call.resolved:
        await finish(job, call.resolved.outcome, call.resolved.content, told=True)
    elif answer and answer.approved:
        await finish(job, "ok", answer.answer, told=True)
    elif answer:
        await finish(job, "error", answer.reason or "The client could not run this tool.")
    return call.finished is not None


async def _reconcile(job: Job) -> Any:
    tool, sent = job.tool, job.call.call.arguments
    if not tool or sent is None:
        return None
    try:
        async with asyncio.timeout(_RECONCILE_SECONDS):
            return await tool.find_outcome(tool.validate(sent), job.context)
    except OutcomeUnknown as known:  # It tells what it does know.
        return known
    except Exception:
        logger.exception("Reconciling a call of %s failed", tool.name)
        return None


async def _conclude(
    job: Job, why: str, found: Any, error: BaseException | None = None, duration: float = 0.0
) -> None:
    """`found` is what `reconcile` said, where that is believed."""
    if found is NOT_DONE:
        return await finish(job, "not_run", f"This call had no effect: {why}.")
    if type(found) is ToolError:  # It failed, and knows exactly how far it had come.
        return await finish(job, "error", f"This call was stopped: {why}. {found}")
    if not isinstance(found, OutcomeUnknown | None):
        return await finish(job, "ok", found, duration=duration)
    tool = job.tool
    guard, started = guard_kind(tool, error), job.call.started
    # A tool that was handed to `Turn.call` is known only by what its start logged.
    harmless = (tool.read_only or tool.idempotent) if tool else started and started.read_only
    outcome: Outcome = "interrupted" if harmless else "unknown"
    if outcome == "interrupted":
        text = f"This call did not finish: {why}. It is safe to make the same call again."
    elif guard == "reworded" and isinstance(error, OutcomeUnknown) and str(error):
        text = (
            "Outcome unknown: this call may or may not have had its effect. Do not repeat it: "
            f"check, or tell the user.\n{error}"
        )
    elif guard == "reworded":
        text = (
            f"Outcome unknown: this call started and was interrupted ({why}). It may or may not "
            "have had its effect. Do not repeat it: check, or tell the user."
        )
    else:
        text = (
            f"{why}. Whether it had an effect first is unknown, so do not make the same call "
            "again. If its arguments were wrong, correct them."
        )
    text = f"{text} {found or ''}".strip()
    await finish(job, outcome, text, duration=duration, guard=guard)
