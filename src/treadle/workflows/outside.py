"""Noticing that a workflow's function waits for something other than a step.

asyncio has no public way to ask that. On a loop that keeps its timers otherwise, none is found.
"""

import asyncio
from contextvars import ContextVar
from typing import Any

owner: ContextVar[object] = ContextVar("owner")
"""The replay whose function this code belongs to. Its tasks, timers and callbacks inherit that."""
_ENDS_A_WAIT = ("_set_result_unless_cancelled", "_call_check_cancel")
"""The callbacks of `asyncio.sleep`, and of a future that stands for a thread's work."""


def waits_outside(replay: object, *, time_outs: bool) -> bool:
    """Whether one of its branches is asleep, awaits a thread or, if asked, has set a time-out."""
    timers: list[Any] = getattr(asyncio.get_running_loop(), "_scheduled", [])
    mine = [it for it in timers if not it.cancelled() and it._context.get(owner) is replay]
    callbacks = [timer._callback for timer in mine]
    for task in asyncio.all_tasks():
        waiting = getattr(getattr(task, "_fut_waiter", None), "_callbacks", None) or ()
        callbacks += [callback for callback, context in waiting if context.get(owner) is replay]
    names = (getattr(callback, "__name__", "") for callback in callbacks)
    return bool(time_outs and mine) or any(name in _ENDS_A_WAIT for name in names)
