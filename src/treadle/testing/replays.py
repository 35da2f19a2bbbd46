"""`replay`: a saved session as a regression test."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from treadle.agent import Agent
from treadle.errors import ConfigError, unknown_name
from treadle.models import ScriptedModel
from treadle.models.adapter import intercept
from treadle.runtime import Session
from treadle.sessions import Store, import_session
from treadle.sessions.effects import child_session
from treadle.sessions.stores.memory import MemoryStore
from treadle.testing.differences import Comparison, outline
from treadle.testing.playback import Playback
from treadle.testing.report import Report, blocking, counted
from treadle.testing.scripts import name_of
from treadle.types import Event, SessionId


async def replay(
    agent: Agent[Any],
    saved: Session[Any] | str | PathLike[str] | bytes,
    *,
    run: Sequence[Any] = (),
    ignore: Sequence[str] = (),
    deps: Any = None,
    check: bool = True,
) -> Report:
    """Give today's agent a session's messages and replies, and compare what it does with the log.

    Only `read_only` tools that needed no approval run. The others get their saved results.

    Args:
        saved: A session, or its export as a file or as bytes.
        run: Further tools, or their names, that are to really run.
        ignore: Regular expressions for text that may differ.
        check: Raise `AssertionError` if there is a difference.
    """
    __tracebackhide__ = True
    if not isinstance(run, list | tuple | set):
        raise ConfigError(f"`run` takes a list of tools or their names, not {run!r:.80}.")
    store, id = await _opened(saved)
    logs, names = await _logs(store, id), set(map(name_of, run))
    comparison, playback = Comparison(logs, ignore), Playback(logs, names)
    if not playback.outlines[id].state.turns:
        raise ConfigError(f"Session {id!r} has no turn to replay. Check its id and its store.")
    called = {call.call.name for call in playback.calls.values()}
    for name in names - called:
        raise ConfigError(unknown_name("tool of this session", name, called))
    with intercept(outside := ScriptedModel()):
        await playback.play(agent, id, deps)

    problems: list[str] = []
    steps = 0
    for session, old in playback.outlines.items():
        new = outline(await playback.store.read(session))
        if new.state.started:  # Or else the parent's call says why not.
            problems += comparison.differences(old, new, new.state.started.agent)
            steps += sum(len(turn.replies) for turn in new.state.turns)
    notes = []
    if playback.from_log:
        tools = ", ".join(sorted(playback.from_log))
        notes.append(f"Not run, so not checked: {tools}. Name a tool in run= to really run it.")
    if unsaved := sum(request.purpose != "compaction" for request in outside.requests):
        notes.append(f"Refused: {counted(unsaved, 'request')} from inside tools or plugins.")
    summary = f"Replayed {counted(steps, 'step')} of session {id!r}: "
    summary += f"{counted(len(problems), 'difference')}{' (- saved, + now)' * bool(problems)}."
    report = Report(summary, problems, notes)
    if check:
        report.check()
    return report


replay_sync = blocking(replay)


async def _opened(saved: Session[Any] | str | PathLike[str] | bytes) -> tuple[Store, SessionId]:
    if isinstance(saved, Session):
        await saved.state()  # It may be another principal's.
        return saved.store, saved.id
    try:
        data = saved if isinstance(saved, bytes) else Path(saved).read_bytes()
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Cannot read the saved session: {error}. Give a file that `treadle sessions export` "
            "wrote, or agent.session(id)."
        ) from None
    store = MemoryStore()
    return store, await import_session(store, data)


async def _logs(store: Store, id: SessionId) -> dict[SessionId, list[Event]]:
    """A session's log, and those of its sub-agents, in the order of their calls."""
    logs = {id: await store.read(id)}
    for call in outline(logs[id]).calls.values():
        # By name and not by parent, since a fork's sub-agents belong to its original.
        if call.started and await store.read(child := child_session(call.id)):
            logs |= await _logs(store, child)
    return logs
