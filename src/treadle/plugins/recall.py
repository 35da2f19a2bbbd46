"""Lets the model search and read what was clipped or compacted out of its sight."""

import json
from collections.abc import Awaitable, Iterator
from typing import NamedTuple

from treadle.errors import ConfigError, ToolError
from treadle.plugins.kit import RECALL, Ranking, passages
from treadle.runtime import Host, Turn
from treadle.sessions import SessionState
from treadle.tools import Context, Tool
from treadle.types import CallFinished, InputQueued, Interrupted, Reminded, Replied

_PASSAGE, _MARGIN = 220, 40


class _Record(NamedTuple):
    id: str
    kind: str
    text: str


class Recall:
    """Offers the `recall` tool, from the moment that there is something for it to find.

    Args:
        page_chars: The most that one call returns.
        enabled: With `False`, the agent has no such tool.
    """

    def __init__(self, *, page_chars: int = 6000, enabled: bool = True) -> None:
        if not isinstance(page_chars, int) or page_chars < 500:
            raise ConfigError(f"Recall: page_chars must be 500 or more, not {page_chars!r}.")
        self._page_chars = page_chars
        self._enabled = enabled

    def setup(self, host: Host) -> None:
        if not self._enabled:
            return
        try:
            host.tool(_RecallTool(self._page_chars))
        except ConfigError:
            return  # The agent has a tool of this name, which a default must not displace.
        host.before_step(_offer)
        host.on_clip(lambda turn, call_id: f'Read them with {RECALL}(id="{call_id}").')


def _offer(turn: Turn) -> Awaitable[None] | None:
    state = turn.state
    return turn.reveal(RECALL) if state.hidden and RECALL not in state.revealed else None


class _RecallTool(Tool):
    name = RECALL
    read_only = granted = deferred = True

    def __init__(self, page_chars: int) -> None:
        self._page_chars = page_chars

    def run(self, context: Context, query: str = "", id: str = "", offset: int = 0) -> str:
        """Search or read this conversation's record, with all that was clipped or compacted.

        Args:
            query: Words to look for. With no query and no id, the record is listed.
            id: The result or message to read, or to search in.
            offset: Where to go on, as the last answer said.
        """
        turn, id = Turn.of(context), id.strip()
        if offset < 0:
            raise ToolError("Give an offset of 0 or more.")
        # A page and its notes stay within the pipeline's cap, or they would be clipped in turn.
        page = max(min(self._page_chars, turn.config.max_result_chars - 200), 100)
        records = [it for it in _records(turn.state) if id in ("", it.id)]
        if id and not records:
            raise ToolError(f"Nothing in this conversation has the id {id[:80]!r}. Try a query.")
        if query.strip():
            return _listed(_search(turn, records, query, id), offset, page)
        if id:
            return _read(records[0], offset, page)
        return _listed([(it, 0) for it in records if it.text], offset, page)


def _records(state: SessionState) -> Iterator[_Record]:
    """Oldest first, so that an offset still holds when the conversation has grown."""
    for entry in state.transcript[:]:
        if isinstance(entry, tuple):
            yield from (_of_result(finished) for finished in entry if finished.name != RECALL)
        elif isinstance(entry, InputQueued) and entry.message:
            yield _Record(entry.id, "the user", entry.message.text)
        elif isinstance(entry, Replied):
            calls = [
                f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})"
                for call in entry.reply.tool_calls
                if call.name != RECALL
            ]
            yield _Record(entry.id, "you", "\n".join([entry.reply.text, *calls]).strip())
        elif isinstance(entry, Interrupted | Reminded):
            kind = "a reminder" if isinstance(entry, Reminded) else "you"
            yield _Record(entry.id, kind, entry.text)
    for turn in state.turns[:]:
        if turn.input.call and turn.input.call.name != RECALL:  # It never entered history.
            yield from map(_of_result, turn.results)


def _of_result(finished: CallFinished) -> _Record:
    kind = f"{'error' if finished.is_error else 'result'} of {finished.name}"
    return _Record(finished.call_id, kind, finished.full_text or finished.text)


def _search(turn: Turn, records: list[_Record], query: str, id: str) -> list[tuple[_Record, int]]:
    """Each passage that matches, by its record and its start. Each is indexed only once."""
    ranking: Ranking[tuple[_Record, int]] = turn.memo.setdefault((RECALL, id), Ranking())
    for record in records:
        start = 0
        for passage in passages(record.text, _PASSAGE):
            ranking.add((record, start), passage)
            start += len(passage)
    return ranking.search(query)


def _listed(hits: list[tuple[_Record, int]], offset: int, page: int) -> str:
    lines: list[str] = []
    for record, start in hits[offset:]:
        start = max(start - _MARGIN, 0)
        excerpt = " ".join(record.text[start : start + _PASSAGE + 2 * _MARGIN].split())
        line = f'id="{record.id}" offset={start} ({record.kind}): {excerpt}'
        page -= len(line) + 1
        if lines and page < 0:
            lines.append(f"[There is more: ask the same with offset={offset + len(lines)}.]")
            break
        lines.append(line)
    return "\n".join(lines) or ("No more matches." if offset else "No match. Try other words.")


def _read(record: _Record, offset: int, page: int) -> str:
    total = len(record.text)
    if offset and offset >= total:
        raise ToolError(f"It has {total} characters, so offset={offset} is past its end.")
    end = min(offset + page, total)
    rest = f"Go on with offset={end}." if end < total else "That is the end."
    return (
        f"[{record.kind}, characters {offset} to {end} of {total}. {rest}]\n"
        + (record.text[offset:end])
    )
