"""A saved session that is cut before a step, and whose later calls are answered from its log."""

from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any

from msgspec.structs import replace

from treadle.agent.built_in_tools import Transfer
from treadle.errors import ConfigError, ToolError
from treadle.runtime import Call, Turn
from treadle.sessions import SessionState, Store, fold
from treadle.sessions.effects import child_session
from treadle.sessions.state import CallState
from treadle.testing.replays import open_saved, saved_result
from treadle.tools.lossless import loader
from treadle.types import events as log


async def cut(saved: Any, step: int | None) -> tuple[list[log.Event], list[CallState]]:
    """The log before a step or else before the last turn's first, and the calls after that."""
    store, id = await open_saved(saved)
    events = await store.read(id)
    turns = [it.seq + 1 for it in events if type(it) is log.TurnStarted]  # With its input.
    steps = [it.seq - 1 for it in events if type(it) is log.Replied]
    if not turns or (step is not None and not 0 < abs(step) <= len(steps)):
        raise ConfigError(f"Session {id!r} has {len(steps)} steps. Check its id, and the step.")
    end = turns[-1] if step is None else steps[step - (step > 0)]
    # Messages that were still to come are left out, and the case brings its own `deps` and model.
    queue = fold(events[:end]).queue
    kept = [it for it in events[:end] if it.id not in queue and type(it) is not log.InputScheduled]
    kept = [
        replace(it, deps="", own_model="") if type(it) is log.InputQueued else it for it in kept
    ]
    return [replace(kept[0], parent=None), *kept[1:]], await _calls(store, id, end)


async def _calls(store: Store, id: Any, after: int = 0) -> list[CallState]:
    state, own = SessionState(), dict[Any, CallState]()
    for event in await store.read(id):
        if (turn := fold([event], state).turn) and event.seq >= after:
            own |= turn.open
    return [it for top in own.values() for it in (top, *await _calls(store, child_session(top.id)))]


async def answer(later: list[CallState], call: Call, run: Callable[[], Awaitable[Any]]) -> Any:
    """An `around_call` hook that lets no side effect through. It uses each saved result once."""
    tool, now = call.tool, Turn.of(call.context).progress.open[call.context.call_id]
    if tool.composite:
        return await run()  # The calls that a sub-agent or a script makes come here too.
    if isinstance(tool, Transfer) and tool.on_handoff:  # The handoff must happen, without that.
        (plain := copy(tool)).on_handoff = None
        return await plain.run(call.context)
    ran = [await run()] if tool.read_only and tool.granted else []  # A handoff, say, must happen.
    for saved in [it for it in later if it.call.name == tool.name]:
        then, new = saved.started, now.started
        # With `once_per`, other arguments may be reworded. A rejected call never started.
        same = then and new and (then.effect or then.arguments) == (new.effect or new.arguments)
        if same or (saved.approvals and saved.call.arguments == now.call.arguments):
            later.remove(saved)
            exact = saved.finished and saved.finished.value  # As a workflow's step has.
            return loader(tool.result_type)(*exact) if exact else saved_result(saved)
    if ran or (tool.read_only and not tool.approval):
        return ran[0] if ran else await run()
    raise ToolError("This call was not run: the saved session has no result for it.")
