"""Telling the truth about calls and turns that did not finish."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

from treadle.errors import OutcomeUnknown, StoreError, TreadleError
from treadle.runtime.approvals import EXPIRED
from treadle.runtime.checks import call_context
from treadle.runtime.core import Delegate
from treadle.runtime.host import logger
from treadle.runtime.outcomes import finish
from treadle.runtime.repeats import guard_kind
from treadle.runtime.step import steers
from treadle.runtime.turn import Turn
from treadle.sessions.state import CallState, RequestState
from treadle.tools import NOT_DONE
from treadle.tools.results import clip, to_content
from treadle.types import CallResolved, Interrupted, Retrying, Text, TextDelta, TurnEnded
from treadle.types.data import encodable
from treadle.types.events import Event, Outcome
from treadle.types.messages import text_of

_RECONCILE_SECONDS = 30
_OVERRUN_SECONDS = 300
"""How long past its time-out a call may go on, in a thread or a process that was paused."""
_CRASH = "the process stopped"
_WHY = {"cancelled": "the turn was cancelled", "withdrawn": "the user sent a new message"}


async def recover(turn: Turn, call: CallState) -> bool:
    """Settle a call that was started earlier, or return `False` if it is to run again."""
    if call.resolved and not (call.resolved.done or call.parked):
        return False
    if await _finish_as_told(turn, call):
        return True
    if _awaits_client(call):
        await cut_short(turn, call, "the client never answered")
        return True
    tool = turn.tool_of(call)
    if tool and (tool.read_only or tool.idempotent or isinstance(tool, Delegate)):
        return False  # A sub-agent goes on from its own log.
    found = await _reconcile(turn, call)
    if found is NOT_DONE and _has_stopped(turn, call):
        return False
    await _conclude(turn, call, _CRASH, None if found is NOT_DONE else found)
    return True


async def cut_short(
    turn: Turn,
    call: CallState,
    why: str,
    *,
    crashed: bool = False,
    error: BaseException | None = None,
    duration: float = 0.0,
) -> None:
    """Give a started call the result that is known, without running it again."""
    if await _finish_as_told(turn, call):
        return
    if (tool := turn.tool_of(call)) and call.started:
        try:
            await tool.withdraw(call_context(turn, call))
        except StoreError:
            raise
        except Exception:
            logger.exception("Withdrawing a call of %s failed", tool.name)
    found = None if tool and tool.read_only else await _reconcile(turn, call)
    stopped = isinstance(tool, Delegate) or (crashed and _has_stopped(turn, call))
    if found is NOT_DONE and not stopped:
        found = None  # Its thread or its request may still be under way.
    await _conclude(turn, call, why, found, error, duration)


async def hand_in_late(turn: Turn, call: CallState, value: Any) -> None:
    """A writer that was taken over can still say what its call returned, as anyone may."""
    if (tool := turn.tool_of(call)) and not tool.read_only:
        with suppress(TreadleError):
            content = (Text(clip(text_of(to_content(value, tool.redact_result)), 2000)),)
            await turn.log.append(
                [CallResolved(call.id, content, "its first writer")], durable=True
            )


async def abandon(turn: Turn, error: Exception | None = None) -> None:
    """End the open turn where it stands. It runs none of its calls, and each gets a result."""
    shown = _shown_text(turn) if turn.streaming else ""
    progress = (await turn.log.refresh()).turn  # A log that was removed has a new state.
    if not progress:
        return
    why = "the turn failed" if error else _WHY[progress.stop or "cancelled"]
    for call in list(progress.calls.values()):
        if call.finished:
            continue
        if not call.started and call.requests and _has_expired(call.requests[-1]):
            await finish(turn, call, "expired", EXPIRED)
        elif not call.started or call.id in turn.unentered:
            await finish(turn, call, "not_run", f"This call was not run: {why}.")
        elif call.id in turn.running or call.parked:
            await cut_short(turn, call, why)
        else:
            await cut_short(turn, call, _CRASH, crashed=True)
    events: list[Event] = [Interrupted(shown)] if shown.strip() else []
    if error:
        # Only our own messages are known to hold no secrets.
        text = encodable(str(error)) if isinstance(error, TreadleError) else ""
        events.append(TurnEnded("failed", type(error).__name__, text))
    else:  # Steers that were meant for a cancelled turn are kept, and start no new one.
        events += steers(turn) if progress.stop == "cancelled" else ()
        events.append(TurnEnded("cancelled"))
    await turn.record(*events, durable=True)


def _has_expired(request: RequestState) -> bool:
    return request.expired and (not request.decision or request.decision.approved)


def _has_stopped(turn: Turn, call: CallState) -> bool:
    """Whether a call of an earlier writer is over. One that only lost its lease may run on."""
    assert call.started
    if not turn.store.claims_expire:
        return True
    tool = turn.tool_of(call)
    seconds = (tool and tool.timeout) or turn.config.tool_timeout or math.inf
    return time.time() > call.started.at + seconds + _OVERRUN_SECONDS


def _awaits_client(call: CallState) -> bool:
    return call.parked and call.requests[-1].asked.request.call_id == call.id


async def _finish_as_told(turn: Turn, call: CallState) -> bool:
    """Use the result that a person or a client has handed in, if there is one."""
    answer = call.requests[-1].decision if _awaits_client(call) else None
    if call.resolved:
        await finish(turn, call, call.resolved.outcome, call.resolved.content)
    elif answer and answer.approved:
        await finish(turn, call, "ok", answer.answer)
    elif answer:
        await finish(turn, call, "error", answer.reason or "The client could not run this tool.")
    return call.finished is not None


async def _reconcile(turn: Turn, call: CallState) -> Any:
    tool = turn.tool_of(call)
    if not (tool and call.started and call.call.arguments is not None):
        return None
    context = call_context(turn, call)
    try:
        async with asyncio.timeout(_RECONCILE_SECONDS):
            return await tool.find_outcome(tool.validate(call.call.arguments), context)
    except OutcomeUnknown as known:  # It tells what it does know.
        return known
    except Exception:
        logger.exception("Reconciling a call of %s failed", tool.name)
        return None


async def _conclude(
    turn: Turn,
    call: CallState,
    why: str,
    found: Any,
    error: BaseException | None = None,
    duration: float = 0.0,
) -> None:
    """`found` is what `reconcile` said, where that is believed."""
    if found is NOT_DONE:
        return await finish(turn, call, "not_run", f"This call had no effect: {why}.")
    if not isinstance(found, OutcomeUnknown | None):
        return await finish(turn, call, "ok", found, duration=duration)
    tool = turn.tool_of(call)
    guard = guard_kind(tool, error)
    outcome: Outcome = "interrupted" if tool and (tool.read_only or tool.idempotent) else "unknown"
    if outcome == "interrupted":
        text = f"This call did not finish: {why}. It is safe to make the same call again."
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
    await finish(turn, call, outcome, text, duration=duration, guard=guard)


def _shown_text(turn: Turn) -> str:
    pieces = []
    for event in turn.log.channel.current or ():
        if type(event) is TextDelta:
            pieces.append(event.text)
        elif type(event) is Retrying:
            pieces.clear()
    return "".join(pieces)
