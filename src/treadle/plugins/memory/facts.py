"""The facts that the model remembers.

Each fact's text is in a record of its own, which goes when the fact is forgotten or its session is
deleted, and outlasts pruning. An index has that record's id for each fact, or `None` if forgotten.
"""

from hashlib import sha256
from typing import Any, Literal

from treadle.errors import ToolError
from treadle.plugins.kit import open_record, storable
from treadle.plugins.memory.index import Hit, Scope
from treadle.runtime import Turn
from treadle.tools import Context, tool
from treadle.types import PluginEvent, SessionId

_MAX_FACTS, _MAX_CHARS = 100, 500


# Only `action` is required, so no call counts as a reworded repeat, which would need approval.
@tool(granted=True, idempotent=True)
async def update_memory(
    action: Literal["remember", "correct", "forget"], context: Context, fact: str = "", id: str = ""
) -> str:
    """Keep a fact about this user for later conversations, or correct or forget one.

    Args:
        fact: To remember or correct: one sentence that stands alone, with dates in full.
        id: To correct or forget: the id of the old fact.
    """
    turn, fact = Turn.of(context), " ".join(storable(fact).split())
    index = await _index(scope := Scope.of(turn))
    if action != "remember" and id not in index.state.plugin_data:
        raise ToolError(f"No fact has the id {id[:80]!r}, so nothing was changed.")
    dropped: dict[str, SessionId | None] = {} if action == "remember" else {id: None}
    if action == "forget":
        await _change(index, dropped)
        return "Forgotten."
    if not 0 < len(fact) <= _MAX_CHARS:
        raise ToolError(f"Give a fact of 1 to {_MAX_CHARS} characters.")
    # One text has one id, so remembering it twice, or in two processes at once, keeps one.
    new = sha256(fact.casefold().rstrip(".。").encode()).hexdigest()[:8]
    if len({it.id for it in await facts_of(scope)} - {new, *dropped}) >= _MAX_FACTS:
        raise ToolError(f"There is room for {_MAX_FACTS} facts. Forget or correct one.")
    top = turn.lineage[-1]
    source = top.session if top.store is scope.store else None  # A run may have no session.
    name = "fact", scope.agent, context.call_id
    record = await open_record(scope.store, *name, owner=scope.owner, source=source)
    await record.append([PluginEvent("fact", [top.session, top.state.seq, fact])], durable=True)
    await _change(index, dropped | {new: record.id})
    return f"Remembered, with the id {new}."


async def facts_of(scope: Scope) -> list[Hit]:
    """Oldest first."""
    found = []
    for id, record in list((await _index(scope)).state.plugin_data.items()):
        for event in (await scope.store.read(record))[-1:] if record else ():
            if isinstance(event, PluginEvent):
                session, seq, text = event.data
                found.append(Hit(id, session, seq, event.at, "fact", text))
    return sorted(found, key=lambda fact: fact.at)


async def _index(scope: Scope) -> Any:
    return await open_record(scope.store, "fact index", scope.agent, owner=scope.owner)


async def _change(index: Any, records: dict[str, SessionId | None]) -> None:
    """Give facts other records, or none, and then delete those that they had."""
    old = {index.state.plugin_data.get(id) for id in records} - {None, *records.values()}
    await index.append([PluginEvent(id, it) for id, it in records.items()], durable=True)
    for record in old:
        await index.store.delete(record, None)
