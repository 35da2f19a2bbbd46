"""`treadle sessions`."""

import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import App, Parameter, validators

from treadle import sessions as saved
from treadle.cli.launches import Launches, leave_other_launches, store_flag
from treadle.cli.options import AgentName, AgentOptions, user
from treadle.cli.saved_sessions import ResumeOptions, StoreOptions, events_of, store_of
from treadle.cli.stderr import note
from treadle.cli.text import (
    AsJson,
    call_line,
    counted,
    inert,
    print_json,
    print_table,
    when,
    write_json,
)
from treadle.cli.turns import OVER, TurnPrinter, charges_of, spending, status_of
from treadle.errors import ConfigError, StoreError
from treadle.runtime import past_request
from treadle.tools import NOT_DONE
from treadle.types import CallStarted, Replied

sessions = App(name="sessions", version_flags=())

Id = Annotated[str, Parameter(help="The session, as `treadle sessions list` shows it.")]
NewId = Annotated[str | None, Parameter(help="The id to give it.")]
_SECONDS = {"min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@sessions.command(name="list")
async def list_sessions(
    *,
    limit: Annotated[int, Parameter(alias="-n", validator=validators.Number(gte=1))] = 20,
    json: AsJson = False,
    where: StoreOptions = StoreOptions(),
) -> None:
    """List sessions, last updated first.

    Args:
        limit: How many to list.
    """
    async with where.open() as stored:
        listing = partial(stored.sessions, mcp=True) if where.agent else store_of(stored).sessions
        found = await listing(limit=limit + 1)
        statuses = [_status(saved.fold(await store_of(stored).read(it.id))) for it in found[:limit]]
    listed = list(zip(found, statuses, strict=False))
    if json:
        for info, status in listed:
            print_json(msgspec.structs.asdict(info) | {"status": status})
    elif listed:
        rows = [(it.id, it.agent, when(it.updated_at), status, it.title) for it, status in listed]
        print_table(("session", "agent", "updated", "status", "first message"), rows)
    else:
        where.nothing("There are no sessions")
    if len(found) > limit:
        note("There are more. Raise --limit to see them.")


@sessions.command
async def show(
    session: Id,
    /,
    *,
    step: int | None = None,
    json: AsJson = False,
    where: StoreOptions = StoreOptions(),
) -> None:
    """Print a conversation, or the request of one of its steps.

    Args:
        step: Print the exact request of this step, counted from 1, less its secrets.
        json: Print a line of JSON for each event of the log.
    """
    async with where.open() as stored:
        events = await events_of(stored, session)
        if step is not None:
            model, request = past_request(events, step)
            encoded = msgspec.json.encode(model.prepare(request))
            write_json(msgspec.json.format(encoded) + b"\n")
            return
    if json:
        for event in events:
            print_json(event)
        return
    from treadle.cli.display import Display, terminal

    display, state, steps = Display(terminal(), whole=True, inputs=True), saved.fold(events), 0
    for event in events:
        if isinstance(event, Replied):
            display.line(f"step {(steps := steps + 1)} · {event.reply.model_id}", "dim")
        display.show(event)
    display.waits(state, store_flag(stored.store))
    for later in state.scheduled.values():
        text = later.input.message.text if later.input.message else ""
        display.line(f"Scheduled for {when(later.due)}: {text}", "yellow")
    for call in _unknown_calls(state):
        display.line(
            f"Outcome unknown: {call.call_id} {call_line(call.name, call.arguments)}", "red"
        )
    display.line(" · ".join(filter(None, [_status(state), spending(charges_of(state))])), "dim")


@sessions.command
async def export(session: Id, /, *, where: StoreOptions = StoreOptions()) -> None:
    """Print a session's whole log as one JSON document."""
    async with where.open() as stored:
        write_json(await saved.export_session(store_of(stored), session))


@sessions.command(name="import")
async def import_session(
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    id: NewId = None,
    where: StoreOptions = StoreOptions(),
) -> None:
    """Add an exported session, and print its id. It never overwrites one.

    Args:
        file: What `treadle sessions export` printed, or - for piped input.
    """
    data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    async with where.open(create=True) as stored:
        imported = await saved.import_session(store_of(stored), data, id=id)
        Launches(stored.store).put(imported, None)  # An earlier session may have had this id.
    print(inert(imported))


@sessions.command
async def fork(
    session: Id,
    /,
    *,
    turns: int | None = None,
    id: NewId = None,
    where: StoreOptions = StoreOptions(),
) -> None:
    """Copy a session, and print the copy's id.

    Args:
        turns: Copy only this many turns. A negative number counts from the end.
    """
    async with where.open() as stored:
        copy = await saved.fork_session(store_of(stored), session, turns=turns, id=id)
        Launches(stored.store).put(copy, Launches(stored.store).get(session))
    print(inert(copy))


@sessions.command
async def delete(session: Id, /, *more: str, where: StoreOptions = StoreOptions()) -> None:
    """Delete sessions for good, with those of their sub-agents.

    Args:
        more: Further sessions.
    """
    async with where.open() as stored:
        for id in (session, *more):  # A slip in one name deletes none.
            await events_of(stored, id)
        for id in (session, *more):
            await saved.delete_session(store_of(stored), id, by=user())
            Launches(stored.store).put(id, None)


@sessions.command
async def prune(*, older_than: str, where: StoreOptions = StoreOptions()) -> None:
    """Delete the sessions that have long been idle, except those that run or await a decision.

    Args:
        older_than: An age in minutes, hours, days or weeks: 90min, 12h, 30d, 8w.
    """
    # Not `m`: whoever means six months by 6m must not lose all but six minutes.
    if not (age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(min|[hdw])", older_than.strip())):
        raise ConfigError(f"{older_than!r} is not an age. Write it as 90min, 12h, 30d or 8w.")
    if where.agent:
        raise ConfigError("prune goes through a whole store. Name that with --store, not --agent.")
    async with where.open() as stored:
        deleted = await saved.delete_idle_sessions(
            store_of(stored), float(age[1]) * _SECONDS[age[2]]
        )
        for id in deleted:
            Launches(stored.store).put(id, None)
    print(f"Deleted {counted(len(deleted), 'session')}.")


@sessions.command
async def resume(session: Id, /, *, where: ResumeOptions = ResumeOptions()) -> int:
    """Carry on a turn that crashed, failed or has been decided."""
    async with where.open() as stored, where.session(stored, session) as opened:
        if status_of(await opened.state()) in OVER:
            raise StoreError(f"Session {session!r} has no turn to resume. Send it a message.")
        return await TurnPrinter(stored.store).finish(opened)


@sessions.command
async def signal(
    session: Id,
    name: str,
    payload: str = "null",
    /,
    *,
    id: str | None = None,
    where: ResumeOptions = ResumeOptions(),
) -> int:
    """Tell a workflow that something has happened, and carry its run on.

    Args:
        name: The signal, as the workflow's `receive` names it.
        payload: What comes with it: JSON, or else text.
        id: Names this signal, so that sending it again counts once.
    """
    value: object = payload
    with suppress(msgspec.DecodeError):
        value = msgspec.json.decode(payload)
    async with where.open() as stored, where.session(stored, session) as opened:
        await opened.signal(name, value, id=id)
        return await TurnPrinter(stored.store).finish(opened)


@sessions.command
async def wake(agent: AgentName, /, *, options: AgentOptions = AgentOptions()) -> None:
    """Carry on, once, each turn of an agent that is due or has crashed, and list them."""
    async with options.load(agent) as loaded:
        leave_other_launches(loaded, options)
        woken = await loaded.wake()
        rows = [(id, _status(await loaded.session(id).state())) for id in woken.carried_on]
    rows += [(id, f"left: {why}") for id, why in woken.left.items()]
    print_table(("session", "status"), rows)


@sessions.command
async def resolve(
    session: Id,
    call: str,
    result: str = "",
    /,
    *,
    not_done: bool = False,
    by: str | None = None,
    where: StoreOptions = StoreOptions(),
) -> None:
    """Say what came of a call whose outcome is unknown.

    Args:
        call: The call's id, as `treadle sessions show` lists it.
        result: What you found out. The model hears it at its next step.
        not_done: It had no effect. Give this in place of a result.
        by: Who says so, for the log. By default your user name.
    """
    if bool(result) == not_done:
        raise ConfigError("Give either the call's result, or --not-done if it had no effect.")
    async with where.open() as stored:
        await events_of(stored, session)
        await stored.session(session).resolve(call, result or NOT_DONE, by=by or user())


def _unknown_calls(state: saved.SessionState) -> list[CallStarted]:
    """Calls that started and have no known result. Those of an open turn may still be running."""
    calls = state.turn.open.values() if state.turn else ()
    unfinished = [it.started for it in calls if not (it.finished or it.resolved or it.parked)]
    return [*state.unknown.values(), *filter(None, unfinished)]


def _status(state: saved.SessionState) -> str:
    unknown = f", {counted(len(state.unknown), 'unknown outcome')}" if state.unknown else ""
    return status_of(state) + unknown
