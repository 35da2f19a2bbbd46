"""An agent as another agent's tool."""

import math
from contextlib import suppress
from typing import Any, Unpack

from treadle.errors import (
    ApprovalClosed,
    OutcomeUnknown,
    StoreError,
    ToolError,
    TreadleError,
    logger,
)
from treadle.runtime import Session
from treadle.runtime.runtime import Delegate, Runtime
from treadle.runtime.session.runners import Sessions
from treadle.runtime.turn.turn import Caller, Turn
from treadle.sessions.effects import child_session, guards_of, guards_to_inherit
from treadle.tools import NOT_DONE, Context, ToolReturn
from treadle.tools.base import Facts, Parked
from treadle.types import ChildEvent, Result, UnknownInherited


class SubAgent(Delegate):
    """Each call has a session of its own, in its parent's store."""

    timeout = math.inf  # Its own limits, and its parent's, bound it.

    def __init__(
        self,
        sessions: Sessions,
        name: str,
        description: str,
        max_depth: int,
        **facts: Unpack[Facts],
    ) -> None:
        self.sessions = sessions
        self.name = name
        self.description = description
        self._max_depth = max_depth
        self._declare(facts)

    @property
    def runtime(self) -> Runtime:
        return self.sessions.runtime

    async def run(self, task: str, context: Context) -> ToolReturn:
        """Hand a task to another agent.

        Args:
            task: All that it needs to know. It sees nothing else of this conversation.
        """
        turn = Turn.of(context)
        if len(turn.lineage) > self._max_depth:
            raise ToolError(f"Sub-agents nest only {self._max_depth} deep. Do this task yourself.")
        if not task.strip():
            raise ToolError("The task is empty. Say what is to be done.")
        child = self._session(turn, context)
        running = turn.sub_agents
        running.append(state := await child.state())
        try:
            await _pass_decisions_down(turn, child, context)
            result: Result[Any] = await child.run(task, id=context.call_id)
            while result.status == "waiting" and not result.pending:  # It has just expired.
                result = await child.run(task, id=context.call_id)
        except StoreError:
            raise
        except Exception as error:
            if not (isinstance(error, TreadleError) and error.result):
                logger.exception("The sub-agent %s failed", self.name)
            why = f"{self.name} stopped early, with {type(error).__name__}."
            raise await self._failure(turn, child, why) from error
        finally:
            running[:] = [other for other in running if other is not state]
        if result.status not in ("waiting", "completed"):
            raise await self._failure(turn, child, f"{self.name} was cancelled.")
        await _pass_guards_up(turn, guards_of(state))
        if result.status == "waiting":
            raise Parked(result.pending)
        return ToolReturn(result.output, result.sources)

    async def _failure(self, turn: Turn, child: Session[Any], why: str) -> ToolError:
        """A task that had begun to change things must not be given out again unasked."""
        await _pass_guards_up(turn, await guards_to_inherit(child.store, await child.events()))
        return OutcomeUnknown(why) if await self._effects(child) else ToolError(why)

    async def withdraw(self, context: Context) -> None:
        turn = Turn.of(context)
        child = self._session(turn, context)
        try:
            await child.cancel()
            if (await child.state()).started:
                await child.work()
        finally:
            await _pass_guards_up(turn, await guards_to_inherit(child.store, await child.events()))

    async def find_outcome(self, arguments: dict[str, Any], context: Context) -> Any:
        child = self._session(Turn.of(context), context)
        turns = (await child.state()).turns
        if turns and turns[-1].ended and turns[-1].ended.status == "completed":
            return turns[-1].text
        if effects := await self._effects(child):
            raise OutcomeUnknown(effects)
        return NOT_DONE

    async def _effects(self, child: Session[Any]) -> str:
        """Tell of the child's calls that may have changed something."""
        state = await child.state()
        calls = [
            (call.name, call.text[:300])
            for turn in state.turns
            for call in turn.results
            if call.outcome in ("ok", "error", "interrupted", "unknown")
        ]
        for call in state.turn.open.values() if state.turn else ():
            if call.started:
                calls.append((call.call.name, "Outcome unknown."))
        lines = "".join(
            f"\n- {name}: {text}"
            for name, text in calls
            if not ((tool := self.runtime.tools.get(name)) and tool.read_only)
        )
        return lines and f"It had already made these calls, so do not repeat them:{lines}"

    def _session(self, turn: Turn, context: Context) -> Session[Any]:
        call_id, id = context.call_id, child_session(context.call_id)
        caller = Caller(
            principal=turn.principal,
            deps=turn.deps,
            can_wait=turn.caller.can_wait,
            parent=turn,
            listener=lambda event: turn.emit(ChildEvent(call_id, self.name, id, event)),
        )
        return Session(self.sessions.runner(turn.store, id, caller))


async def _pass_decisions_down(turn: Turn, child: Session[Any], context: Context) -> None:
    for request in turn.progress.open[context.call_id].approvals:
        if (made := request.decision) and not request.asked.binding:
            with suppress(ApprovalClosed):  # It was passed down on an earlier round.
                await child.decide(
                    made.request_id,
                    made.approved,
                    by=made.by,
                    reason=made.reason,
                    answer=made.answer,
                )


async def _pass_guards_up(turn: Turn, guards: list[UnknownInherited]) -> None:
    if news := [it for it in guards if it.started.call_id not in turn.state.inherited]:
        await turn.record(*news)
