"""Which earlier calls a call may repeat."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from treadle.errors import OutcomeUnknown
from treadle.runtime.calls.checks import MCP_PREFIX, Job, has_relatives
from treadle.runtime.turn.turn import Turn
from treadle.sessions.effects import FORKED, guards_to_inherit, unfinished
from treadle.sessions.log import Log
from treadle.sessions.manage import costing_only, open_forks, unsettled_calls
from treadle.sessions.state import Guard
from treadle.tools import Tool
from treadle.tools.base import Arguments
from treadle.types import CallId, SessionId
from treadle.types.events import Event, GuardKind, UnknownInherited
from treadle.types.schemas import Schema, referent

_OPEN = "call was interrupted earlier, and may already have had its effect."
_FINISHED = "An identical call has already had its effect, in work that failed or is left out here."
_RECORDED = "An earlier call has had the same effect, or may have had it."
_MASK = "**********"
"""What format 1 logged for a `SecretStr`, which may have had any value."""


class Repeats(NamedTuple):
    calls: tuple[CallId, ...] = ()
    """The earlier calls that make this one need approval."""
    reason: str = ""
    key: str = ""
    """The idempotency key of an identical call whose outcome is open."""


def guard_kind(tool: Tool | None, error: BaseException | None) -> GuardKind:
    """How widely a call is guarded once `error`, or with none a crash or a cancel, has ended it."""
    if not (tool and error and is_mistake(error)):
        return "reworded"
    return "identical" if tool.approval or tool.reconcile or tool.once_per else "unlisted"


def is_mistake(error: BaseException) -> bool:
    """Whether the error, and all that led to it, is built in and is not about I/O."""
    if isinstance(error, OutcomeUnknown):
        return not error.guards_rewording
    errors = [error]
    for each in errors:
        if type(each).__module__ != "builtins" or isinstance(each, OSError):
            return False
        grouped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        causes = (each.__cause__, each.__context__, *grouped)
        errors += [cause for cause in causes if cause and cause not in errors]
    return True


def duplicates(reply: Iterable[Job]) -> list[Job]:
    """The side effects of one reply that are identical to an earlier one in it."""
    seen: set[bytes] = set()
    found = []
    for job in reply:
        call, tool = job.call, job.tool
        sent = (call.requested or call.call).arguments
        if not tool or tool.read_only or sent is None or (plain := identity(tool, sent)) is None:
            continue
        # As sent too, since a validator may make values up.
        forms = {msgspec.json.encode((tool.name, it), order="sorted") for it in (sent, plain)}
        if forms & seen and not (call.approvals or call.started or call.finished):
            found.append(job)
        seen |= forms
    return found


def identity(tool: Tool, arguments: Arguments) -> Arguments | None:
    """The arguments as calls are compared by them, or `None` if they are not valid."""
    try:
        return tool.plain(tool.validate(arguments))
    except Exception:
        return None  # The pipeline reports that.


async def find_repeats(job: Job, tool: Tool, recorded: list[CallId]) -> Repeats:
    """`recorded` are the calls of any session that have had the effect which `once_per` names."""
    reasons, key = {id: _RECORDED for id in recorded if id != job.call.id}, ""
    for guard in () if tool.read_only else await _guards(job.turn, tool):
        started = guard.started
        identical = job.plain == started.arguments or job.call.call.arguments == guard.sent
        if job.effect and started.effect:
            if job.effect != started.effect:
                continue
        elif not (identical or (guard.kind == "reworded" and _rewords(tool, job.plain, guard))):
            continue
        if guard.kind == "finished":
            reasons[started.call_id] = _FINISHED
            continue
        if identical:
            key = key or started.idempotency_key
        if identical and guard.repeatable and tool.idempotent and key == started.idempotency_key:
            reasons.pop(started.call_id, None)
        else:
            reasons[started.call_id] = f"{'An identical' if identical else 'A similar'} {_OPEN}"
    return Repeats(tuple(reasons), " ".join(dict.fromkeys(reasons.values())), key)


async def _guards(turn: Turn, tool: Tool) -> list[Guard]:
    """Those of relatives, of the sessions above, and of sub-agents that run side by side."""
    root = turn.lineage[-1]
    found = await _guards_of_relatives(root, tool) if has_relatives(root) else []
    # What a granted tool changes is in its session, and a fork has left that out too.
    is_lasting = not tool.granted or hasattr(tool, "on_handoff")
    for state in (*[above.state for above in turn.lineage], *turn.sub_agents):
        found += [it for it in state.guards.values() if it.kind != "finished" or is_lasting]
    for above in turn.lineage:
        if above.progress.replies:  # A reply from before a resolution does not know of that.
            found += [Guard(call, "reworded") for call, told in above.state.settled if told.done]
    return [guard for guard in found if guard.started.name == tool.name]


async def _guards_of_relatives(root: Turn, tool: Tool) -> list[Guard]:
    """The open outcomes of an MCP client's other calls, or of a session's line of forks.

    What a fork has finished becomes the session's own guard, so that one approval lifts it.
    """
    store, state, started = root.store, root.state, root.state.started
    assert started
    if root.session.startswith(MCP_PREFIX):
        calls = await unsettled_calls(
            store, owner=started.owner, agent=started.agent, prefix=MCP_PREFIX
        )
        return [Guard(call, "reworded") for info, call in calls if info.id != root.session]
    forks = root.memo[FORKED] = root.memo.get(FORKED) or await open_forks(store, state)
    lines = (await forks.refresh()).plugin_data
    line = lines.get(root.session, root.session)
    found: list[UnknownInherited] = []
    for id in {line, *(SessionId(id) for id in lines if lines[id] == line)} - {root.session}:
        async with costing_only(store, id):
            found += await _unseen_effects(root, id)
    found = [it for it in found if it.started.name == tool.name]
    found = [it for it in found if it.started.call_id not in state.inherited]
    if finished := [it for it in found if it.guard == "finished"]:
        await root.record(*finished)
    still_open = [it for it in found if it.guard != "finished"]
    return [Guard(it.started, it.guard or "reworded", it.repeatable) for it in still_open]


async def _unseen_effects(root: Turn, id: SessionId) -> list[UnknownInherited]:
    """The guards for what a relative has done. Its log is read again only once it has grown."""
    known: tuple[Event | None, list[UnknownInherited]] = root.memo.get((FORKED, id), (None, []))
    last, guards = known
    if last and await root.store.read(id, last.seq - 1) == [last]:
        return guards
    events, _ = await root.store.skim(id)
    other, own = await Log(root.store, id, skim=True).refresh(), root.state
    if not (events and other.started and own.started and other.started.owner == own.started.owner):
        return []
    seen = {it.call_id for turn in own.turns for it in turn.results} | set(root.progress.open)
    guards = [
        it
        for it in await guards_to_inherit(root.store, events, seen)
        if it.started.call_id not in seen
        # An outcome that a fork was made with has a guard on each side, which is settled there.
        and (it.guard == "finished" or it.started.at >= other.started.at)
    ]
    if not unfinished(other):  # Or else a sub-agent's log may grow.
        root.memo[FORKED, id] = events[-1], guards
    return guards


def _rewords(tool: Tool, plain: Arguments, earlier: Guard) -> bool:
    root = tool.spec.parameters
    before = {
        value
        for arguments in (earlier.started.arguments, earlier.sent)
        for value in _telling_values(arguments, [root], root)
    }
    if earlier.sent is None and _MASK in before:
        return True
    return not before.isdisjoint(_telling_values(plain, [root], root))


def _telling_values(value: Any, schemas: list[Any], root: Schema) -> Iterator[str]:
    """The required values, at any depth, that are not booleans or one of a fixed set."""
    options = _options(schemas, root)
    if any(value in it.get("enum", ()) or value == it.get("const") for it in options):
        return
    if isinstance(value, dict):
        required = {name for it in options for name in _required(it)}
        properties = [it.get("properties", {}) for it in options]
        for name, item in value.items():
            declared = [fields[name] for fields in properties if name in fields]
            if not declared:  # In a free dictionary, a key is a value too.
                yield from _telling_values(name, [it.get("propertyNames") for it in options], root)
                declared = [it.get("additionalProperties") for it in options]
            elif name not in required:
                # Where nothing is required, what was given is all that tells calls apart.
                is_default = any(item == it.get("default") for it in _options(declared, root))
                if required or is_default:
                    continue
            yield from _telling_values(item, declared, root)
    elif isinstance(value, list):
        for place, item in enumerate(value):
            declared = [[*it.get("prefixItems", ())[place:], it.get("items")][0] for it in options]
            yield from _telling_values(item, declared, root)
    elif isinstance(value, str):
        yield " ".join(value.casefold().split())
    elif not isinstance(value, bool | None):
        yield str(value).removesuffix(".0")


def _required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return names if isinstance(names, list) else []


def _options(schemas: list[Any], root: Schema) -> list[Schema]:
    """These schemas, and all that they refer to or combine."""
    found = [it for it in schemas if isinstance(it, dict)]
    for schema in found:
        more = [it for key in ("anyOf", "oneOf", "allOf") for it in schema.get(key, ())]
        more.append(referent(schema, root))
        found += [it for it in more if isinstance(it, dict) and not any(it is s for s in found)]
    return found
