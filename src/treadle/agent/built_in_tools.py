"""The tools that an agent's own arguments bring: transfers, and withdrawing a kept request."""

from typing import Any

from treadle.errors import ToolError
from treadle.runtime import Turn
from treadle.runtime.calls.audit import audit
from treadle.runtime.calls.checks import Job
from treadle.runtime.calls.pipeline import WITHDRAW
from treadle.runtime.config import Config
from treadle.sessions import SessionState
from treadle.tools import Context, Tool
from treadle.tools.calling import run_body
from treadle.types import CancelAsked, HandedOff


class Transfer(Tool):
    granted = True

    def __init__(self, member: Config[Any, Any]) -> None:
        agent, about = member.name, member.description
        self.name = f"transfer_to_{agent}"
        self.description = f"Hand the conversation over to the {agent} agent. {about}".strip()
        self.read_only = not member.on_handoff  # That may have effects, which must not be repeated.
        self._agent, self.on_handoff = agent, member.on_handoff

    async def run(self, context: Context) -> str:
        turn = Turn.of(context)
        progress = turn.progress
        first = next(
            (it for it in progress.calls.values() if isinstance(turn.find(it.call.name), Transfer)),
            None,
        )
        if not (first and progress.replies):
            raise ToolError("Only a model's own call can hand a conversation over.")
        if first.id != context.call_id:
            raise ToolError("This reply has already handed the conversation over.")
        if self.on_handoff:
            await run_body(self.on_handoff, [context], {})
        await turn.record(HandedOff(self._agent))
        return f"The {self._agent} agent has the conversation now, and answers the user."


class WithdrawRequest(Tool):
    name = WITHDRAW
    idempotent = granted = deferred = True

    async def run(self, request: str, context: Context) -> str:
        """Take back a call that still waits for approval, because the user no longer wants it.

        Args:
            request: The request's id, as the call's result gave it.
        """
        turn = Turn.of(context)
        kept = turn.state.kept.get(request)

        def if_open(state: SessionState) -> list[CancelAsked]:
            if not (kept and request in state.kept and kept.approval.open):
                raise ToolError("No such request is open. It may just have been decided.")
            return [CancelAsked(request, turn.config.name)]

        if kept or request not in turn.state.dismissed:  # Or else a crash has cut this call short.
            await turn.log.append_if(if_open)
        if kept:
            job = Job(turn, kept.call, turn.find(kept.call.call.name))
            await audit(job, "not_run", "The model withdrew it.", settled_by=turn.config.name)
        return "The request is withdrawn, and the call will not run."
