"""Noticing that a new step may be a logged side effect, which the code now asks for otherwise."""

import asyncio
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from treadle.sessions.effects import EffectRecord, child_session, guards_to_inherit
from treadle.sessions.state import CallState
from treadle.tools import Tool
from treadle.tools.redaction import redacted
from treadle.tools.results import clip
from treadle.types import ApprovalDecided, CallFinished, CallId, Text
from treadle.workflows.replay import Replay, Step, step_of

_MAX_GUESSES = 1000


class Stop(NamedTuple):
    """Why a step needs approval, and the logged one that it may replace."""

    reason: str
    replaces: dict[str, Any]


class _Asked(NamedTuple):
    """A request in the log about an old step."""

    step: str
    change: str
    decision: ApprovalDecided | None
    replaced: bool
    """The step that was asked about has run, or has kept the result. So it is the effect now."""
    refused: bool
    """That very step has come again, and was turned down. So the decision is for it alone."""


class Changes:
    def __init__(self, replay: Replay) -> None:
        self.stops: list[Stop] = []
        """In a dry run, the steps that would stop."""
        self.guessed: str | None = None
        """In a dry run, the first new step that was given a made-up result."""
        self.replay = replay
        self._notes = replay.turn.state.plugin_data
        self._calls = {call.id: call for call in replay.progress.keyed.values()}
        self._paired: dict[CallId, str] = {}
        self._guesses = 0
        self._lock = asyncio.Lock()

    def kept(self, call: CallState) -> CallFinished | None:
        """The logged result that a person has chosen in place of this call."""
        last = call.approvals[-1] if call.approvals else None
        old = last and last.asked.request.call_id == call.id and last.asked.request.replaces
        if last and old and last.decision and last.decision.keep:
            return self._result_of(self._calls[old["call_id"]])
        return None

    def meet(self, old: CallState) -> None:
        """The code asks for a logged step. So one that was taken to replace it has not done so."""
        asked = self._asked.get(old.id)
        if step := self._paired.get(old.id) or (asked and asked.decision and asked.step):
            self.replay.note(f"{old.id} outlived {step}", True)

    async def judge(
        self, tool: Tool, arguments: dict[str, Any], key: str
    ) -> Stop | CallFinished | None:
        """Whether a new step needs approval, has a result decided for it already, or may run."""
        if not self._unmatched():
            return None
        async with self._lock:  # Steps side by side each get an old one of their own.
            for old in self._like(tool, arguments, key):
                change, asked = self._change(old, tool, arguments), self._asked.get(old.id)
                other = asked if asked and asked.step != key else None
                if other and (other.replaced or other.step in self.replay.matched):
                    continue  # It has been paired with another step.
                if f"{old.id} replaced" in self._notes or not await self._had_effect(old):
                    continue
                self._paired[old.id] = key
                if asked and asked.decision and asked.change == change and not asked.refused:
                    return self._as_decided(old, tool, asked.decision)
                if await self._is_kept_for_all(old, change):
                    return self._result_of(old)
                return self._stop(old, tool, arguments, change)
        return None

    async def preview(self, step: Step) -> CallFinished | None:
        """In a dry run, note what would stop. Go past new steps while logged ones are ahead."""
        tool, is_open = getattr(step, "tool", None), step.last and not step.last.finished
        if tool and not (tool.read_only or is_open):
            verdict = await self.judge(tool, step.arguments, step.key)
            if isinstance(verdict, CallFinished):
                return verdict
            self.stops += [verdict] if verdict else []
        self._guesses += 1
        if self._guesses > _MAX_GUESSES or all(it.id in self._paired for it in self._unmatched()):
            return None
        self.guessed = self.guessed or step.name
        return CallFinished(CallId(""), step.name, "ok", ())

    def _unmatched(self) -> list[CallState]:
        """The side effects that were in the log when this replay began, and that it has not met."""
        matched = self.replay.matched
        self._effects[:] = [call for call in self._effects if step_of(call) not in matched]
        return self._effects

    @cached_property
    def _effects(self) -> list[CallState]:
        prefix, calls = f"{self.replay.prefix}/", self._calls.values()
        return [it for it in calls if step_of(it).startswith(prefix) and self._is_effect(it)]

    def _is_effect(self, call: CallState) -> bool:
        """A step that has kept another's result stands for that one's effect."""
        if not call.started:
            return _was_refused(call) and self.kept(call) is not None
        may_have = not call.finished or call.finished.outcome in ("ok", "unknown", "interrupted")
        return may_have and not call.started.read_only

    @cached_property
    def _asked(self) -> dict[CallId, _Asked]:
        """The last request about each old step."""
        found, calls = {}, self._calls.values()
        ran = {step_of(call) for call in calls if call.started or self._is_effect(call)}
        for call in calls:
            for each in call.approvals:
                step, old = step_of(call), each.asked.request.replaces
                is_own = each.asked.request.call_id == call.id
                if old and is_own and f"{old['call_id']} outlived {step}" not in self._notes:
                    found[old["call_id"]] = _Asked(
                        step, old["change"], each.decision, step in ran, _was_refused(call)
                    )
        return found

    def _like(self, tool: Tool, arguments: dict[str, Any], key: str) -> list[CallState]:
        """The unmatched effects of this tool, or with these arguments: the most alike first."""
        found = [
            old
            for old in self._unmatched()
            if self._paired.get(old.id, key) == key
            if old.call.name == tool.name or old.call.arguments == arguments
        ]
        return sorted(found, key=lambda old: len(_differing(old, arguments)))

    def _change(self, old: CallState, tool: Tool, arguments: dict[str, Any]) -> str:
        """Names the change, the same in every run that it touches."""
        what = (old.call.name, tool.name, _differing(old, arguments))
        return EffectRecord.digest(f"changed step of {self.replay.turn.config.name}", what)

    async def _had_effect(self, old: CallState) -> bool:
        """A step that is an agent or a workflow had one only if something in it did."""
        store = self.replay.turn.store
        events = await store.read(child_session(old.id))
        return not events or bool(await guards_to_inherit(store, events))

    def _as_decided(
        self, old: CallState, tool: Tool, decision: ApprovalDecided
    ) -> CallFinished | None:
        """An argument that is new on each replay makes a step other than the one that was asked."""
        if decision.keep:
            return self._result_of(old)
        if not decision.approved:
            text = Text(f"This changed step was rejected. {decision.reason}".strip())
            return CallFinished(old.id, tool.name, "rejected", (text,))
        self.replay.note(f"{old.id} replaced", True)  # An approval is used once.
        return None

    async def _is_kept_for_all(self, old: CallState, change: str) -> bool:
        """`Workflow.keep_all` records when it was called. That covers what was logged by then."""
        assert old.asked
        store = self.replay.turn.shared_store
        times = await EffectRecord(store, change).calls()
        return bool(old.finished) and any(old.asked.at <= float(at) for at in times)

    def _result_of(self, old: CallState) -> CallFinished:
        unknown = Text("The step whose result was to be kept has none: its outcome is unknown.")
        end = self.kept(old) or old.finished
        return end or CallFinished(old.id, old.call.name, "unknown", (unknown,))

    def _stop(self, old: CallState, tool: Tool, arguments: dict[str, Any], change: str) -> Stop:
        secret = [*tool.redact, *((old.asked and old.asked.redact) or ())]
        before, now = redacted(old.call.arguments or {}, secret), redacted(arguments, secret)
        reason = (
            f"The workflow has changed. Its log has {_spelled(old.call.name, before)}, which the "
            f"code has not asked for, and the code now asks for {_spelled(tool.name, now)}."
        )
        replaces = {"call_id": old.id, "tool": old.call.name, "arguments": before, "change": change}
        return Stop(reason, replaces)


def _was_refused(call: CallState) -> bool:
    return call.finished is not None and call.finished.outcome == "rejected"


def _differing(old: CallState, arguments: dict[str, Any]) -> list[str]:
    before = old.call.arguments or {}
    return sorted(name for name in {*before, *arguments} if before.get(name) != arguments.get(name))


def _spelled(name: str, arguments: dict[str, Any]) -> str:
    given = ", ".join(f"{key}={msgspec.json.encode(it).decode()}" for key, it in arguments.items())
    return f"{name}({clip(given, 300)})"
