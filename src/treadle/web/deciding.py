"""The part of the HTTP API in which people decide requests, in their own sessions or anyone's."""

from typing import Annotated, Any

from msgspec import Meta
from starlette.exceptions import HTTPException

from treadle.errors import ApprovalClosed
from treadle.tools import NOT_DONE
from treadle.web.access import Visit
from treadle.web.patches import with_rights

_Reason = Annotated[str, Meta(max_length=10_000)]
_Outcome = Annotated[str, Meta(pattern=r"\S", max_length=10_000)]


async def list_approvals(visit: Visit) -> Any:
    """What the user may decide, in anyone's session. It shows none of the conversation."""
    requests = await visit.site.agent.pending() if visit.site.can_approve else []
    return [with_rights(request, True) for request in requests if await visit.can_approve(request)]


async def list_entries(visit: Visit) -> Any:
    """All that waits for the user, and as many closed entries as `history` asks for."""
    room, found = visit.number("history") or 0, []
    for entry in await visit.site.desk.entries(history=room > 0) if visit.site.can_approve else ():
        if (room or entry.state != "closed") and await visit.can_approve(entry.request):
            found.append(entry)
            room -= entry.state == "closed"
    return found


async def decide(
    visit: Visit,
    id: str,
    *,
    approved: bool,
    reason: _Reason = "",
    keep: bool = False,
    arguments: dict[str, Any] | None = None,
    answer: Any = None,
) -> None:
    if approved and keep:
        raise HTTPException(422, "A step is either approved, or its logged result is kept.")
    state = await visit.site.agent.session(visit.session_id).state()
    request = next((request for request in state.pending if request.id == id), None)
    started = state.started
    if not (request and started and started.agent == visit.site.agent.name and not started.parent):
        raise ApprovalClosed("This request was decided, was withdrawn or has expired.")
    await visit.decide(request, approved, reason, keep, arguments, answer)


async def resolve(visit: Visit, id: str, *, result: _Outcome | None) -> None:
    """Settling a call lets it be made again unasked, so it takes the right to approve."""
    unsettled = (it.request for it in await visit.site.desk.entries() if it.state == "unsettled")
    call = next(
        (it for it in unsettled if (it.session, it.call_id) == (visit.session_id, id)), None
    )
    if not call:
        raise HTTPException(409, "The outcome of this call is not in doubt.")
    if not await visit.can_approve(call):
        await visit.chat()  # Someone else's session is a 404.
        raise HTTPException(403, "You may not settle this. The app's `can_approve` decides.")
    session = visit.site.agent.session(call.session)
    await session.resolve(id, result or NOT_DONE, by=visit.user.id)
