"""`replay`: a saved session as a regression test."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from treadle.agent import Agent
from treadle.agent.sub_agent import SubAgent
from treadle.errors import ConfigError, ModelError, ToolError, unknown_name
from treadle.models import Request, ScriptedModel
from treadle.models.adapter import intercept
from treadle.runtime import Call, Delegate, Hooks, Session, Turn
from treadle.sessions import Store, import_session
from treadle.sessions.effects import child_session
from treadle.sessions.log import Log
from treadle.sessions.state import CallState, TurnState
from treadle.sessions.stores.memory import MemoryStore
from treadle.testing.differences import Comparison, Logs, outline, was_cut_short
from treadle.testing.report import Report, blocking, counted
from treadle.testing.scripts import name_of
from treadle.tools import Tool, ToolReturn
from treadle.tools.base import Parked
from treadle.types import Pending, Reply, SessionId, Text
from treadle.types import events as log
from treadle.workflows.flow import AgentTool
from treadle.workflows.workflow import Workflow, replayed

_WRITTEN_BY_TOOLS = (log.PluginEvent, log.ToolsRevealed, log.HandedOff)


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
    store, id = await open_saved(saved)
    names, problems, from_log, steps = set(map(name_of, run)), list[str](), set[str](), 0
    if not outline(await store.read(id)).state.turns:
        raise ConfigError(f"Session {id!r} has no turn to replay. Check its id and its store.")
    logs = await logs_of(store, id)
    called = {call.call.name for it in logs.values() for call in outline(it).calls.values()}
    for name in names - called:
        raise ConfigError(unknown_name("tool of this session", name, called))

    async def compare(agent: Agent[Any], id: SessionId) -> None:
        nonlocal steps
        if isinstance(agent, Workflow):
            return await compare_run(agent.as_tool(), id)
        logs = await logs_of(store, id)
        comparison, playback = Comparison(logs, ignore), _Playback(logs, names)
        await playback.play(agent, id, deps)
        from_log.update(playback.from_log)
        for session, old in playback.outlines.items():
            new = outline(await playback.store.read(session))
            if new.state.started:  # Or else the parent's call says why not.
                problems.extend(comparison.differences(old, new, new.state.started.agent))
                steps += sum(len(turn.replies) for turn in new.state.turns)
        for tool, child in playback.workflows:
            await compare_run(tool, child)

    async def compare_run(workflow: Any, id: SessionId) -> None:
        nonlocal steps
        await workflow.runtime.start()
        await (own := Log(store, id)).refresh()
        changes, end = await replayed(workflow.sessions, own, deps)
        steps += len((now := changes.replay).matched)
        if lines := list(Comparison(logs, ignore).of_run(now, end)):
            problems.append("\n".join([f"Workflow {workflow.name!r}:", *lines]))
        for step in now.matched.values():
            tool, last = getattr(step, "tool", None), step.last
            if isinstance(tool, AgentTool) and last and last.started:
                await compare(tool.agent, child_session(last.id))
            elif tool:
                from_log.add(tool.name)

    with intercept(outside := ScriptedModel()):
        await compare(agent, id)
    notes = []
    if tools := ", ".join(sorted(from_log)):
        advice = "" if isinstance(agent, Workflow) else " Name a tool in run= to really run it."
        notes.append(f"Not run, so not checked: {tools}.{advice}")
    if unsaved := sum(request.purpose != "compaction" for request in outside.requests):
        notes.append(f"Refused: {counted(unsaved, 'request')} from inside tools or plugins.")
    summary = f"Replayed {counted(steps, 'step')} of session {id!r}: "
    summary += f"{counted(len(problems), 'difference')}{' (- saved, + now)' * bool(problems)}."
    report = Report(summary, problems, notes)
    if check:
        report.check()
    return report


replay_sync = blocking(replay)


async def open_saved(saved: Session[Any] | str | PathLike[str] | bytes) -> tuple[Store, SessionId]:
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


async def logs_of(store: Store, id: SessionId) -> dict[SessionId, list[log.Event]]:
    """A session's log, and those of its sub-agents, in the order of their calls."""
    logs = {id: await store.read(id)}
    for call in outline(logs[id]).calls.values():
        # By name and not by parent, since a fork's sub-agents belong to its original.
        if call.started and await store.read(child := child_session(call.id)):
            logs |= await logs_of(store, child)
    return logs


class _SameIds(MemoryStore):
    """Gives each call the id that it had, and so each sub-agent's session too."""

    def __init__(self, saved: Sequence[log.Event]) -> None:
        super().__init__()
        self.replied: dict[SessionId, log.Replied] = {}
        """The saved reply that each session is about to log."""
        # A direct call's id derives from this event's, and the model is told a kept request's.
        self._taken = {it.input_id: it.id for it in saved if type(it) is log.InputTaken}
        asked = (it.request for it in saved if type(it) is log.ApprovalAsked)
        self._kept = {it.call_id: it.id for it in asked if it.on_message == "keep"}

    async def append(
        self, session: SessionId, events: Sequence[log.Event], **options: Any
    ) -> list[log.Event]:
        return await super().append(session, [self._same(session, it) for it in events], **options)

    def _same(self, session: SessionId, event: log.Event) -> log.Event:
        if type(event) is log.Replied:
            saved = self.replied.pop(session)
            return replace(event, id=saved.id, call_ids=saved.call_ids)
        if type(event) is log.InputQueued:
            return replace(event, own_model="")  # No model is asked.
        if type(event) is log.InputTaken:
            return replace(event, id=self._taken.get(event.input_id, event.id))
        if type(event) is log.ApprovalAsked and (id := self._kept.pop(event.call_id, None)):
            return replace(event, request=dataclasses.replace(event.request, id=id))
        return event


class _Playback:
    """Plays a saved session's inputs, replies and decisions to today's agent."""

    def __init__(self, saved: Logs, run: Collection[str]) -> None:
        self.store = _SameIds([event for events in saved.values() for event in events])
        self.outlines = {id: outline(events) for id, events in saved.items()}
        self.calls = {id: call for it in self.outlines.values() for id, call in it.calls.items()}
        self.from_log: set[str] = set()
        """The tools whose results were taken from the log."""
        self.workflows: list[tuple[Tool, SessionId]] = []
        """The runs of workflows that were called as tools."""
        self._saved = saved
        self._run = run
        self._keeps: dict[str, TurnState] = {}
        """For each call whose request was kept, the turn that came while it waited."""

    async def play(self, agent: Agent[Any], id: SessionId, deps: Any) -> None:
        # Rate limits and a principal's present rights both depend on the moment.
        # The log holds only what checks have passed.
        checks = ("check_input", "check_result", "check_output")
        off: dict[str, Any] = dict.fromkeys(("rate_limits", *checks), ())
        agent = await agent.rehearsal(self.store, self._adapt, refresh_principal=None, **off)
        state = self.outlines[id].state
        assert state.started
        session = agent.session(id, deps=deps, approver=lambda it: self._decide(session, it))
        # What plugins noted before the first request, such as remembered facts, shaped its prompt.
        opening = takewhile(lambda it: type(it) is not log.SettingsChanged, self._saved[id])
        noted = [it for it in opening if type(it) is log.PluginEvent] if state.setup else []
        await self.store.append(id, [replace(state.started, parent=None), *noted], after=0)
        for turn, following in pairwise(state.turns):
            self._keeps |= {it.call_id: following for it in turn.results if it.outcome == "waiting"}
        for turn in state.turns:
            await self._give(session, turn)
            await session.work()

    async def _give(self, session: Session[Any], turn: TurnState) -> None:
        """Queue a saved turn's input, after the decision that brought it, if one did."""
        id, now = session.id, await session.state()
        if not now.knows(turn.input.id):
            saved = self._saved[id] if now.kept else ()
            decisions = (it for it in saved if type(it) is log.ApprovalDecided)
            events = [it for it in decisions if it.request_id == turn.input.request]
            inputs = [replace(turn.input, deps=""), *self._steers(id, turn.input.id, 0)]
            await self.store.append(id, [*events, *inputs], after=now.seq)

    def _adapt(self, hooks: Hooks) -> None:
        hooks.on_event = hooks.on_stream = hooks.on_flush = ()
        hooks.before_step = (self._catch_up, *hooks.before_step)
        # The log holds what came out of the agent's own wrappers, so these two go outside them.
        hooks.around_request = (self._reply,)
        hooks.around_call = (self._result, *hooks.around_call)
        # Under a policy, a call begins only once its reply is logged, and so has its saved id.
        hooks.policy += (lambda *call: True,)

    def _saved_turn(self, session: SessionId, input_id: str) -> TurnState | None:
        return (
            self.outlines[session].state.turn_of.get(input_id) if session in self._saved else None
        )

    def _before(self, session: SessionId, input_id: str, step: int) -> Sequence[log.Event]:
        """The saved events between a turn's step, counted from 0, and the step before it."""
        if not (turn := self._saved_turn(session, input_id)) or step >= len(turn.replies):
            return ()
        events, end = self._saved[session], turn.replies[step].seq - 1
        start = end
        while start and type(events[start - 1]) is not log.Replied:
            start -= 1
        return events[start:end]

    def _steers(self, session: SessionId, input_id: str, step: int) -> list[log.Event]:
        before = self._before(session, input_id, step)
        if not (taken := [it.input_id for it in before if type(it) is log.InputTaken]):
            return []
        answers, state = self.outlines[session].answers, self.outlines[session].state
        own = [id for id in taken if state.turn_of[id] is state.turn_of[input_id]]
        return [state.inputs[id] for id in own if id != input_id and id not in answers]

    async def _catch_up(self, turn: Turn) -> None:
        """Repeat what people and compactions did to the session before this step."""
        for event in self._before(turn.session, turn.progress.input.id, len(turn.progress.replies)):
            if type(event) in (log.CallResolved, log.UnknownInherited):
                await turn.record(event)
            elif type(event) is log.Compacted:  # History is not compared, but tools come of it.
                await turn.record(log.Compacted(reason="replay"))

    async def _reply(self, turn: Turn, request: Request, send: object) -> Reply:
        id, input_id, step = turn.session, turn.progress.input.id, len(turn.progress.replies)
        saved = self._saved_turn(id, input_id)
        if saved and step < len(saved.replies):
            if steers := self._steers(id, input_id, step + 1):
                await turn.log.append(steers)
            self.store.replied[id] = saved.replies[step]
            return saved.replies[step].reply
        if saved and (not saved.ended or saved.ended.status == "cancelled"):
            await turn.log.append([log.CancelAsked(input_id)])
            await asyncio.Future()  # The cancel ends this wait.
        last = request.messages[-1].text
        raise ModelError(f"The saved session has no reply to this request. {last:.300}".strip())

    async def _decide(self, session: Session[Any], request: Pending) -> bool | str:
        """Only what a person approved then, with the same arguments, is approved now."""
        saved = self.calls[request.call_id]
        if following := self._keeps.pop(request.call_id, None):
            await self._give(session, following)
            await session.state()
            return False  # Its turn has stopped, so this is not heard.
        if was_cut_short(saved):
            return True  # It gets its saved result, and does not run.
        for asked in reversed(saved.approvals):
            if asked.asked.binding and (decision := asked.decision):
                if not decision.approved:
                    return decision.reason or False
                if asked.asked.request.arguments == request.arguments:
                    if edits := decision.arguments:
                        await session.decide(request.id, True, arguments=edits)
                    return True
        return "The saved session has no approval for this call."

    async def _result(self, call: Call, run: Callable[[], Awaitable[Any]]) -> Any:
        tool, saved = call.tool, self.calls[call.context.call_id]
        turn = Turn.of(call.context)
        started = turn.progress.calls[saved.id].started
        if not was_cut_short(saved):
            if not saved.started:
                raise ToolError("This call would now be allowed to run.")
            same = started and started.arguments == saved.started.arguments
            if isinstance(tool, Delegate):
                if (child := child_session(saved.id)) in self._saved:
                    if not isinstance(tool, SubAgent) or tool.sessions.driver.converses:
                        return await run()
                    self.workflows.append((tool, child))
                    return saved_result(saved)
            elif (tool.name in self._run and same) or (tool.read_only and not saved.approvals):
                with suppress(Parked):  # A client ran it, and there is none now.
                    return await run()
            self.from_log.add(tool.name)
        if saved.started and saved.finished:  # It may have written to its session, as todos do.
            during = self._saved[turn.session][saved.started.seq : saved.finished.seq]
            await turn.record(*(it for it in during if type(it) in _WRITTEN_BY_TOOLS))
        return saved_result(saved)


def saved_result(call: CallState) -> ToolReturn:
    done = call.finished
    if done and done.outcome == "ok":
        whole = (Text(done.full_text), *done.content[1:]) if done.full_text else done.content
        edited = bool(call.requested and not done.full_text)  # The pipeline says so again.
        return ToolReturn(whole[edited:], done.sources)
    error = ToolError(done.full_text or done.text if done else "This call had not finished.")
    error.outcome = done.outcome if done else "not_run"  # type: ignore[assignment]
    raise error
