"""The part of the HTTP API in which people decide requests, in their own sessions or anyone's."""

from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta
from starlette.exceptions import HTTPException

from treadle.errors import ApprovalClosed
from treadle.tools import NOT_DONE
from treadle.tools.redaction import HIDDEN
from treadle.web.access import Visit
from treadle.web.api import Reason
from treadle.web.patches import with_rights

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
    session: str,
    id: str,
    *,
    approved: bool,
    reason: Reason = "",
    keep: bool = False,
    arguments: dict[str, Any] | None = None,
    answer: Any = None,
) -> None:
    """Approve, reject, answer or `keep`. Anyone may reject what is asked for them."""
    if approved and keep:
        raise HTTPException(422, "A step is either approved, or its logged result is kept.")
    agent, user = visit.site.agent, visit.user
    state = await agent.session(session).state()
    request, started = next((it for it in state.pending if it.id == id), None), state.started
    if not (request and started and started.agent == agent.name and not started.parent):
        raise ApprovalClosed("This request was decided, was withdrawn or has expired.")
    own = request.principal == user.id
    if not ((own and not (approved or keep)) or await visit.can_approve(request)):
        raise HTTPException(403, "You may not approve this. The app's `can_approve` decides.")
    shown = request.arguments | (request.unmasked or {})
    if any(HIDDEN in str(shown.get(name, HIDDEN)) for name in arguments or ()):
        raise HTTPException(403, "You may change only the arguments that you can see.")
    edited = arguments and replace(request, arguments=request.arguments | arguments)
    if edited and not await visit.can_approve(edited):
        raise HTTPException(403, "You may not approve it with these changes.")
    # The turn goes on with its owner's rights, never with the approver's.
    handle = agent.session(session, principal=user if own else None)
    details: Any = {"reason": reason, "keep": keep, "arguments": arguments, "answer": answer}
    await handle.decide(id, approved, by=user.id, go_on=True, **details)


async def resolve(visit: Visit, session: str, id: str, *, result: _Outcome | None) -> None:
    """Settling a call lets it be made again unasked, so it takes the right to approve."""
    unsettled = (it.request for it in await visit.site.desk.entries() if it.state == "unsettled")
    if not (
        call := next((it for it in unsettled if (it.session, it.call_id) == (session, id)), None)
    ):
        raise HTTPException(409, "The outcome of this call is not in doubt.")
    if not await visit.can_approve(call):
        await visit.chat(session)  # Someone else's session is a 404.
        raise HTTPException(403, "You may not settle this. The app's `can_approve` decides.")
    await visit.site.agent.session(session).resolve(id, result or NOT_DONE, by=visit.user.id)
