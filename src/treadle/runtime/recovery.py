"""Telling the truth about calls and turns that did not finish."""

import asyncio
from typing import Any

from treadle.errors import OutcomeUnknown, StoreError, TreadleError
from treadle.runtime.checks import call_context
from treadle.runtime.core import Delegate
from treadle.runtime.host import logger
from treadle.runtime.outcomes import finish
from treadle.runtime.step import steers
from treadle.runtime.turn import Turn
from treadle.sessions.state import CallState
from treadle.tools import NOT_DONE
from treadle.types import Interrupted, Retrying, TextDelta, TurnEnded
from treadle.types.data import encodable
from treadle.types.events import Event

_RECONCILE_SECONDS = 30
_CRASH = "the process stopped"
_WHY = {"cancelled": "the turn was cancelled", "withdrawn": "the user sent a new message"}


async def recover(turn: Turn, call: CallState) -> bool:
    """Settle a call that was started earlier, or return `False` if it is to run again."""
    if await _finish_as_told(turn, call):
        return True
    if _awaits_client(call):
        await cut_short(turn, call, "the client never answered")
        return True
    tool = turn.tool_of(call)
    if tool and (tool.read_only or tool.idempotent or isinstance(tool, Delegate)):
        return False  # A sub-agent goes on from its own log.
    found = await _reconcile(turn, call)
    if found is NOT_DONE:
        return False
    await _conclude(turn, call, _CRASH, found)
    return True


async def cut_short(
    turn: Turn, call: CallState, why: str, *, crashed: bool = False, duration: float = 0.0
) -> None:
    """Give a started call the result that is known, without running it again."""
    if await _finish_as_told(turn, call):
        return
    if (tool := turn.tool_of(call)) and call.started:
        try:
            await tool.withdraw(call_context(turn, call, call.started.idempotency_key))
        except StoreError:
            raise
        except Exception:
            logger.exception("Withdrawing a call of %s failed", tool.name)
    if tool and (tool.read_only or tool.idempotent):
        text = f"This call did not finish: {why}. It is safe to make it again."
        return await finish(turn, call, "interrupted", text, duration=duration)
    found = await _reconcile(turn, call)
    if found is NOT_DONE and not crashed and not isinstance(tool, Delegate):
        found = None  # Its thread or its request may still be under way.
    await _conclude(turn, call, why, found, duration)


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
        if not call.started or call.id in turn.unentered:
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


def _awaits_client(call: CallState) -> bool:
    return call.parked and call.requests[-1].asked.request.call_id == call.id


async def _finish_as_told(turn: Turn, call: CallState) -> bool:
    """Use the result that a person or a client has handed in, if there is one."""
    answer = call.requests[-1].decision if _awaits_client(call) else None
    if call.resolved:
        await finish(turn, call, "ok", call.resolved.content)
    elif answer and answer.approved:
        await finish(turn, call, "ok", answer.answer)
    elif answer:
        await finish(turn, call, "error", answer.reason or "The client could not run this tool.")
    return call.finished is not None


async def _reconcile(turn: Turn, call: CallState) -> Any:
    tool = turn.tool_of(call)
    if not (tool and call.started and call.call.arguments is not None):
        return None
    context = call_context(turn, call, call.started.idempotency_key)
    try:
        async with asyncio.timeout(_RECONCILE_SECONDS):
            return await tool.find_outcome(tool.validate(call.call.arguments), context)
    except OutcomeUnknown as known:  # It tells what it does know.
        return known
    except Exception:
        logger.exception("Reconciling a call of %s failed", tool.name)
        return None


async def _conclude(
    turn: Turn, call: CallState, why: str, found: Any, duration: float = 0.0
) -> None:
    if found is NOT_DONE:
        await finish(turn, call, "not_run", f"This call had no effect: {why}.")
    elif not isinstance(found, OutcomeUnknown | None):
        await finish(turn, call, "ok", found, duration=duration)
    else:
        text = (
            f"Outcome unknown: this call started and was interrupted ({why}). It may or may not "
            "have had its effect. Do not repeat it: check, or tell the user."
        )
        await finish(turn, call, "unknown", f"{text} {found or ''}".strip(), duration=duration)


def _shown_text(turn: Turn) -> str:
    pieces = []
    for event in turn.log.channel.current or ():
        if type(event) is TextDelta:
            pieces.append(event.text)
        elif type(event) is Retrying:
            pieces.clear()
    return "".join(pieces)
