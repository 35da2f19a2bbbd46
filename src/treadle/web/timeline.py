"""Every request that a session has made or paid for, and its calls, for the inspector."""

from typing import Any

from msgspec.structs import asdict

from treadle.sessions import SessionState, fold
from treadle.types import events as log
from treadle.types.reply import Charge, Usage


def timeline(events: list[log.Event]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    calls: list[dict[str, Any]] = []
    state, steps, began = SessionState(), 0, 0.0

    def add(end: float, duration: float, charge: Charge, **more: Any) -> None:
        row: dict[str, Any] = {"step": None, "source": "", "finish_reason": "", "calls": []}
        row |= {"turn": len(state.turns) - 1, "at": end - duration, "duration": duration}
        rows.append(
            row | asdict(charge.usage) | {"model": charge.model_id, "cost": charge.cost} | more
        )

    for event in events:
        turn = state.turn
        asks = state.setup and turn and not (turn.open or turn.answered or turn.stop)
        fold((event,), state)
        match event:
            case log.Replied(reply):
                steps, calls = steps + 1, []
                more = {"step": steps, "finish_reason": reply.finish_reason, "calls": calls}
                add(event.at, event.duration, reply.charge(event.at), **more)
            case log.Spent(charge, source):
                add(charge.at or event.at, event.duration, charge, source=source)
            case log.CallFinished(_, name, outcome, duration=took):
                span = {"at": event.at - took, "duration": took}
                calls.append({"name": name, "outcome": outcome} | span)
            case log.CancelAsked() if asks and turn and turn.stop:
                add(event.at, event.at - began, Charge(Usage()), finish_reason="stopped")
            case log.TurnEnded("failed", "ModelError" | "ContextOverflow" | "MediaRefused") if asks:
                add(event.at, event.at - began, Charge(Usage()), finish_reason="failed")
        if not isinstance(event, log.InputQueued | log.Interrupted | log.PluginEvent):
            began = event.at
    return rows
