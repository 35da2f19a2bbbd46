"""`treadle approvals`."""

import sys
from typing import Annotated

from cyclopts import App, Parameter

from treadle.cli.app import COMPLETED
from treadle.cli.options import user
from treadle.cli.saved_sessions import (
    NO_RESUME_OPTIONS,
    NO_STORE_OPTIONS,
    ResumeOptions,
    StoreOptions,
)
from treadle.cli.text import AsJson, call_line, print_json, print_table, visible, when
from treadle.cli.turns import TurnPrinter
from treadle.errors import ApprovalClosed
from treadle.sessions import pending_requests

approvals = App(
    name="approvals", help="List and decide the calls that wait for approval.", version_flags=()
)

By = Annotated[str | None, Parameter(help="Who decides, for the log. By default your user name.")]
RecordOnly = Annotated[
    bool, Parameter(help="Leave the turn for `treadle sessions resume`.", show_default=False)
]


@approvals.command(name="list")
async def list_requests(*, json: AsJson = False, where: StoreOptions = NO_STORE_OPTIONS) -> None:
    """List the open requests, oldest first."""
    async with where.open() as stored:
        requests = await (stored.agent.pending() if where.agent else pending_requests(stored.store))
    if json:
        for request in requests:
            print_json(request)
    elif not requests:
        where.nothing("Nothing waits for approval")
    elif sys.stdout.isatty():
        from treadle.cli.display import Display, terminal

        display = Display(terminal())
        for it in requests:
            facts = (it.agent, it.principal, f"session {it.session}", when(it.asked_at))
            display.request(it, f"{it.id}  {' · '.join(filter(None, facts))}")
    else:
        for it in requests:
            call = visible(call_line(it.tool, it.arguments))
            print_table((), [(it.id, it.session, it.agent, call)])


@approvals.command
async def approve(
    id: str,
    /,
    *,
    by: By = None,
    record_only: RecordOnly = False,
    where: ResumeOptions = NO_RESUME_OPTIONS,
) -> int:
    """Approve a request, and carry its turn on.

    Args:
        id: The request, as `treadle approvals list` shows it.
    """
    return await _decide(id, True, "", by, record_only, where)


@approvals.command
async def reject(
    id: str,
    /,
    *reason: str,
    by: By = None,
    record_only: RecordOnly = False,
    where: ResumeOptions = NO_RESUME_OPTIONS,
) -> int:
    """Reject a request, and carry its turn on.

    Args:
        id: The request, as `treadle approvals list` shows it.
        reason: What the model is told.
    """
    return await _decide(id, False, " ".join(reason), by, record_only, where)


async def _decide(
    id: str, approved: bool, reason: str, by: str | None, record_only: bool, where: ResumeOptions
) -> int:
    async with where.open() as stored:
        request = next((it for it in await pending_requests(stored.store) if it.id == id), None)
        if not request:
            raise ApprovalClosed(
                f"There is no open request {id!r}: it may have been decided or withdrawn, or "
                "have expired. See `treadle approvals list`."
            )
        if record_only:
            session = stored.agent.session(request.session)
            await session.decide(id, approved, by=by or user(), reason=reason)
            return COMPLETED
        async with where.session(stored, request.session) as session:
            await session.decide(id, approved, by=by or user(), reason=reason)
            return await TurnPrinter(stored.agent.store).finish(session, session.stream())
