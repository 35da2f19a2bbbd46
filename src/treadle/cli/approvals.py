"""`treadle approvals`."""

import sys
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import App, Parameter

from treadle.cli.app import COMPLETED
from treadle.cli.options import user
from treadle.cli.saved_sessions import ResumeOptions, StoreOptions, store_of
from treadle.cli.text import AsJson, call_line, print_json, print_table, visible, when
from treadle.cli.turns import TurnPrinter
from treadle.errors import ApprovalClosed, ConfigError
from treadle.sessions import pending_requests
from treadle.workflows import Workflow

approvals = App(name="approvals", version_flags=())

Id = Annotated[str, Parameter(help="The request, as `treadle approvals list` shows it.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DecisionOptions(ResumeOptions):
    by: str | None = None
    """Who decides, for the log. By default you."""
    record_only: bool = False
    """Leave the turn for `sessions resume` or a wake."""


@approvals.command(name="list")
async def list_requests(*, json: AsJson = False, where: StoreOptions = StoreOptions()) -> None:
    """List the open requests, oldest first."""
    async with where.open() as stored:
        requests = await (stored.pending() if where.agent else pending_requests(store_of(stored)))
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
            call = visible(call_line(it.tool, it.arguments | (it.unmasked or {})))
            print_table((), [(it.id, it.session, it.agent, call, visible(it.reason))])


@approvals.command
async def approve(id: Id, /, *, where: DecisionOptions = DecisionOptions()) -> int:
    """Approve a request, and carry its turn on."""
    return await _decide(id, True, where)


@approvals.command
async def reject(id: Id, /, *reason: str, where: DecisionOptions = DecisionOptions()) -> int:
    """Reject a request, and carry its turn on.

    Args:
        reason: What the model is told.
    """
    return await _decide(id, False, where, reason=" ".join(reason))


@approvals.command
async def answer(id: Id, text: str, /, *, where: DecisionOptions = DecisionOptions()) -> int:
    """Answer a question, in JSON unless it asks for text, and carry its turn on."""
    return await _decide(id, True, where, answer=text)


@approvals.command
async def keep(id: Id, /, *, all: bool = False, where: DecisionOptions = DecisionOptions()) -> int:
    """Give a workflow's changed step the logged result in place of running it, and go on.

    Args:
        all: Do so in every run of --agent that has this change. They go on at the next wake.
    """
    return await _decide(id, False, where, everywhere=all, keep=True)


async def _decide(
    id: str, approved: bool, where: DecisionOptions, everywhere: bool = False, **more: Any
) -> int:
    more["by"] = where.by or user()
    async with where.open() as stored:
        request = next((it for it in await pending_requests(store_of(stored)) if it.id == id), None)
        if not request:
            raise ApprovalClosed(
                f"There is no open request {id!r}: it may have been decided or withdrawn, or "
                "have expired. If it is in another store, give --store or --agent."
            )
        if everywhere:
            if not isinstance(stored, Workflow):
                raise ConfigError("With --all, name the workflow: --agent MODULE:NAME.")
            await stored.keep_all(request, by=more["by"])
        elif where.record_only:
            await stored.session(request.session).decide(id, approved, **more)
        else:
            async with where.session(stored, request.session) as session:
                await session.decide(id, approved, **more)
                return await TurnPrinter(stored.store).finish(session)
    return COMPLETED
