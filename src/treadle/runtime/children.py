"""An agent as another agent's tool."""

import math
from contextlib import suppress
from typing import Any

from treadle.errors import ApprovalClosed, LimitReached, ModelError, ToolError
from treadle.runtime.core import Delegate, Runtime
from treadle.runtime.session import Session
from treadle.runtime.turn import Caller, Turn
from treadle.tools import NOT_DONE, Context, ToolReturn
from treadle.tools.base import Parked
from treadle.types import CallFinished, ChildEvent, SessionId, UnknownInherited


class SubAgent(Delegate):
    """Each call has a session of its own, in its parent's store."""

    timeout = math.inf  # Its own limits, and its parent's, bound it.

    def __init__(self, runtime: Runtime, name: str, description: str, max_depth: int) -> None:
        self.runtime = runtime
        self.name = name
        self.description = description
        self._max_depth = max_depth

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
        for request in turn.progress.calls[context.call_id].requests:
            if (made := request.decision) and not request.asked.binding:
                with suppress(ApprovalClosed):  # It was passed down on an earlier round.
                    await child.decide(
                        made.request_id,
                        made.approved,
                        by=made.by,
                        reason=made.reason,
                        answer=made.answer,
                    )
        try:
            result = await child.run(task, id=context.call_id)
        except (LimitReached, ModelError) as error:
            await self._pass_doubts_up(turn, child)
            done = "".join(
                f"\n- {call.name}: {call.text[:300]}" for call in await self._effects(child)
            )
            raise ToolError(
                f"{self.name} stopped early, with {type(error).__name__}."
                + (done and f" It had already made these calls, so do not repeat them:{done}")
            ) from error
        await self._pass_doubts_up(turn, child)
        if result.status == "waiting":
            raise Parked(result.pending)
        if result.status != "completed":
            raise ToolError(f"{self.name} was cancelled before it finished.")
        return ToolReturn(result.output, result.sources)

    async def withdraw(self, context: Context) -> None:
        turn = Turn.of(context)
        child = self._session(turn, context)
        if (await child.state()).started:
            await child.cancel()
            await child.work()
            await self._pass_doubts_up(turn, child)

    async def find_outcome(self, arguments: dict[str, Any], context: Context) -> Any:
        child = self._session(Turn.of(context), context)
        turns = (await child.state()).turns
        if turns and turns[-1].ended and turns[-1].ended.status == "completed":
            return turns[-1].text
        return None if await self._effects(child) else NOT_DONE

    async def _effects(self, child: Session[Any]) -> list[CallFinished]:
        """The child's calls that may have changed something."""
        return [
            call
            for turn in (await child.state()).turns
            for call in turn.results
            if call.outcome in ("ok", "error", "interrupted", "unknown")
            and not ((tool := self.runtime.tools.get(call.name)) and tool.read_only)
        ]

    def _session(self, turn: Turn, context: Context) -> Session[Any]:
        call_id, id = context.call_id, SessionId(f"sub-{context.call_id}")
        caller = Caller(
            deps=turn.deps,
            can_wait=turn.caller.can_wait,
            parent=turn,
            listener=lambda event: turn.emit(ChildEvent(call_id, self.name, id, event)),
        )
        return Session(self.runtime, turn.log.store, id, turn.principal, caller)

    async def _pass_doubts_up(self, turn: Turn, child: Session[Any]) -> None:
        for call_id, started in (await child.state()).unknown.items():
            if call_id not in turn.state.unknown:
                await turn.record(UnknownInherited(started))
