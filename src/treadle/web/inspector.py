"""A session's steps, and the exact request of each, system prompt included."""

import asyncio
from typing import Any

from starlette.exceptions import HTTPException

from treadle.runtime.requests import past_request
from treadle.types import events as log
from treadle.web.site import Visit


async def list_steps(visit: Visit) -> Any:
    return await asyncio.to_thread(_timeline, await _events(visit))


async def show_request(visit: Visit) -> Any:
    events, step = await _events(visit), visit.number("step", visit.request.path_params["step"])
    if not step or step > sum(type(event) is log.Replied for event in events):
        raise HTTPException(404, f"The session has no step {step}.")
    model, request = past_request(events, step)
    return model.prepare(request)


async def _events(visit: Visit) -> list[log.Event]:
    if not visit.can_inspect:
        raise HTTPException(403, "You may not inspect sessions. The app's `can_inspect` decides.")
    return await (await visit.chat(reading=True)).session.events()


def _timeline(events: list[log.Event]) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    calls: dict[str, list[dict[str, Any]]] = {}
    turn = -1
    for event in events:
        if isinstance(event, log.TurnStarted):
            turn += 1
        elif isinstance(event, log.Replied):
            reply = event.reply
            steps.append(
                {
                    "step": len(steps) + 1,
                    "turn": turn,
                    "at": event.at - event.duration,
                    "duration": event.duration,
                    "model": reply.model_id,
                    "finish_reason": reply.finish_reason,
                    "input_tokens": reply.usage.input_tokens,
                    "cache_read_tokens": reply.usage.cache_read_tokens,
                    "output_tokens": reply.usage.output_tokens,
                    "cost": reply.charge(event.at).cost,
                    "calls": [],
                }
            )
            calls = dict.fromkeys(event.call_ids, steps[-1]["calls"])
        elif isinstance(event, log.CallFinished) and event.call_id in calls:
            call = {"name": event.name, "outcome": event.outcome, "duration": event.duration}
            calls[event.call_id].append(call)
    return steps
