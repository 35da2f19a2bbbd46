"""The facts that the model remembers.

A fact's text is in the log of the session that remembered it, and so goes when that is deleted.
A record beside the sessions has, for each id, that session and a number, or `None` if forgotten.
"""

from hashlib import sha256
from typing import Any, Literal

from treadle.errors import ToolError
from treadle.plugins.kit import open_record, storable
from treadle.plugins.memory.index import Hit, Scope
from treadle.runtime import Turn
from treadle.tools import Context, tool
from treadle.types import PluginEvent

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
    record = await _record(scope := Scope.of(turn))
    dropped = [] if action == "remember" else [PluginEvent(f"#{id}")]
    if dropped and f"#{id}" not in record.state.plugin_data:
        raise ToolError(f"No fact has the id {id[:80]!r}, so nothing was changed.")
    if action == "forget":
        await record.append(dropped, durable=True)
        return "Forgotten."
    if not 0 < len(fact) <= _MAX_CHARS:
        raise ToolError(f"Give a fact of 1 to {_MAX_CHARS} characters.")
    # One text has one id, so remembering it twice, or in two processes at once, keeps one.
    new = sha256(fact.casefold().rstrip(".。").encode()).hexdigest()[:8]
    if len({it.id for it in await facts_of(scope)} - {new, id if dropped else ""}) >= _MAX_FACTS:
        raise ToolError(f"There is room for {_MAX_FACTS} facts. Forget or correct one.")
    event, place = PluginEvent(f"fact {new}", fact), [turn.session, turn.state.seq]
    if turn.store is scope.store:
        await turn.record(event, durable=True)
    else:  # The run has no stored session, so the record itself holds the text.
        place = [record.id, record.state.seq]
        await record.append([event])
    await record.append([*dropped, PluginEvent(f"#{new}", place)], durable=True)
    return f"Remembered, with the id {new}."


async def facts_of(scope: Scope) -> list[Hit]:
    """Oldest first."""
    data, found = (await _record(scope)).state.plugin_data, {}
    places = {name[1:]: place for name, place in data.items() if name[0] == "#" and place}
    # Each session is read once, from its earliest fact on.
    for session, after in dict(sorted(places.values(), reverse=True)).items():
        for it in await scope.store.read(session, after):
            if isinstance(it, PluginEvent) and (id := it.name.removeprefix("fact ")) in places:
                found[id] = Hit(id, session, it.seq, it.at, "fact", it.data)
    return sorted(found.values(), key=lambda fact: fact.at)


async def _record(scope: Scope) -> Any:
    return await open_record(scope.store, "facts", scope.agent, owner=scope.owner)
