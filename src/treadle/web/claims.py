"""Which client runs a tool that has a side effect. The log grants each call to one."""

import time

import msgspec

from treadle.errors import ApprovalClosed
from treadle.sessions import SessionState
from treadle.sessions.log import Log
from treadle.types import CallId, PluginEvent
from treadle.web.toolbox import Toolbox


class Grant(msgspec.Struct):
    client: str
    call_id: CallId
    until: float | None
    """When the client counts as gone, unless it has claimed the call again."""

    @property
    def lapsed(self) -> bool:
        return self.until is not None and time.time() >= self.until

    def is_unanswered(self, state: SessionState) -> bool:
        call = state.turn.calls.get(self.call_id) if state.turn else None
        if call and not call.finished:
            return not (call.resolved or call.requests[-1].decision)
        return self.call_id in state.unknown


def grant_of(state: SessionState, id: str) -> Grant | None:
    return msgspec.convert(state.plugin_data.get(f"claim {id}"), Grant | None)


async def claim(
    log: Log, tools: Toolbox, id: str, client: str, seconds: float | None
) -> Grant | None:
    """Ask for a request, and give the grant that then holds. A repeatable tool needs none."""

    def if_free(state: SessionState) -> list[PluginEvent]:
        request = next((r for r in state.pending if r.id == id and r.kind == "answer"), None)
        if not request:
            raise ApprovalClosed(f"The request {id!r:.100} does not wait for an answer.")
        held = grant_of(state, id)
        if tools.is_repeatable(request.tool) or (held and held.client != client):
            return []
        grant = Grant(client, request.call_id, None if seconds is None else time.time() + seconds)
        return [] if grant == held else [PluginEvent(f"claim {id}", msgspec.to_builtins(grant))]

    await log.append_if(if_free)
    return grant_of(log.state, id)
