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
from treadle.tools.results import to_content
from treadle.types import (
    CallId,
    CallStarted,
    ChildEvent,
    Event,
    LiveEvent,
    Result,
    UnknownInherited,
)


class SubAgent(Delegate):
    """Each call has a session of its own, in its parent's store."""

    timeout = math.inf  # Its own limits, and its parent's, bound it.

    def __init__(
        self,
        sessions: Sessions,
        name: str,
        description: str,
        input: Any,
        max_depth: int,
        **facts: Unpack[Facts],
    ) -> None:
        self.sessions = sessions
        self.name = name
        self.description = description
        self._max_depth = max_depth

        async def run(task: Any, context: Context) -> ToolReturn:
            """Hand a task to another agent.

            Args:
                task: All that it needs to know. It sees nothing else of this conversation.
            """
            raise NotImplementedError  # `execute` runs it, also on a copy with other sessions.

        run.__annotations__["task"], self.run = input, run
        self._declare(facts)

    @property
    def runtime(self) -> Runtime:
        return self.sessions.runtime

    def prompt(self, task: Any) -> Any:
        if not self.sessions.driver.converses:
            return task
        if isinstance(task, str) and not task.strip():
            raise ToolError("The task is empty. Say what is to be done.")
        return task if isinstance(task, str) else to_content(task)

    async def execute(self, arguments: dict[str, Any], context: Context) -> ToolReturn:
        turn = Turn.of(context)
        if len(turn.lineage) > self._max_depth:
            raise ToolError(f"Sub-agents nest only {self._max_depth} deep. Do this task yourself.")
        task = self.prompt(arguments["task"])
        child = self.session(turn, context.call_id)
        running = turn.sub_agents
        running.append(state := await child.state())
        try:
            await _pass_decisions_down(turn, child, context)
            result: Result[Any] = await child.run(task, id=context.call_id)
            while result.status == "waiting" and not result.waiting_for:  # It has just expired.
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
            raise Parked(result.waiting_for)
        return ToolReturn(result.output, result.sources)

    async def _failure(self, turn: Turn, child: Session[Any], why: str) -> ToolError:
        """A task that had begun to change things must not be given out again unasked."""
        await _pass_guards_up(turn, await guards_to_inherit(child.store, await child.events()))
        return OutcomeUnknown(why) if await self._effects(child) else ToolError(why)

    async def withdraw(self, context: Context) -> None:
        turn = Turn.of(context)
        child = self.session(turn, context.call_id)
        try:
            await child.cancel()
            if (await child.state()).started:
                await child.work()
        finally:
            await _pass_guards_up(turn, await guards_to_inherit(child.store, await child.events()))

    async def find_outcome(self, arguments: dict[str, Any], context: Context) -> Any:
        child = self.session(Turn.of(context), context.call_id)
        turns = (await child.state()).turns
        if turns and turns[-1].ended and turns[-1].ended.status == "completed":
            return (await child.result()).output
        if effects := await self._effects(child):
            raise OutcomeUnknown(effects)
        return NOT_DONE

    async def _effects(self, child: Session[Any]) -> str:
        """Tell of the child's calls that may have changed something."""
        state = await child.state()
        started = {it.call_id: it for it in await child.events() if type(it) is CallStarted}
        ends = {it.call_id: it for turn in state.turns for it in turn.results}
        lines = ""
        for id, call in started.items():
            tool, end = self.runtime.tools.get(call.name), ends.get(id)
            had_none = end and end.outcome not in ("ok", "interrupted", "unknown")
            if not (call.read_only or (tool and tool.read_only) or had_none):
                lines += f"\n- {call.name}: {end.text[:300] if end else 'Outcome unknown.'}"
        return lines and f"It had already made these calls, so do not repeat them:{lines}"

    def session(self, turn: Turn, call_id: CallId) -> Session[Any]:
        id = child_session(call_id)

        def show(event: Event | LiveEvent) -> None:
            turn.emit(ChildEvent(call_id, self.name, id, event))

        caller = Caller(
            principal=turn.principal,
            deps=turn.deps,
            can_wait=turn.caller.can_wait,
            parent=turn,
            listener=None if turn.config.check_output else show,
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
                    keep=made.keep,
                    arguments=made.arguments,
                )


async def _pass_guards_up(turn: Turn, guards: list[UnknownInherited]) -> None:
    if news := [it for it in guards if it.started.call_id not in turn.state.inherited]:
        await turn.record(*news)
