"""The end of every call: redact, cap, audit, log the result."""

from contextlib import suppress
from typing import Any

from treadle.concurrency.tasks import uninterrupted
from treadle.errors import ToolError
from treadle.runtime import checks
from treadle.runtime.audit import audit, is_audited
from treadle.runtime.host import logger
from treadle.runtime.turn import Turn
from treadle.sessions.effects import EffectRecord
from treadle.sessions.state import CallState
from treadle.tools import Tool, ToolReturn
from treadle.tools.results import clip, to_content
from treadle.types import CallFinished, CallResolved, Content, Text
from treadle.types.events import GuardKind, Outcome

RECALL = "recall"
"""The tool that reads what was clipped, where a plugin provides it."""
_MAX_KEPT_CHARS = 20_000_000
_MAX_MEDIA_BYTES = 20_000_000


async def finish(
    turn: Turn,
    call: CallState,
    outcome: Outcome,
    value: Any,
    *,
    duration: float = 0.0,
    guard: GuardKind | None = None,
) -> None:
    tool = turn.tool_of(call)
    try:
        content = to_content(value, tool.redact_result if tool else ())
    except ToolError as error:
        logger.error("The result of %s cannot be converted", call.call.name, exc_info=error)
        if tool and tool.read_only:
            outcome, content = "error", (Text(str(error)),)
        else:  # An error would invite a repeat.
            outcome, guard = "unknown", "reworded"
            content = (Text(f"The tool ran, so do not repeat this call. {error}"),)
    content, full_text = _capped(turn, call, content)
    sources = tuple(value.sources) if isinstance(value, ToolReturn) else ()
    finished = CallFinished(
        call.id, call.call.name, outcome, content, full_text, sources, duration, guard
    )
    if is_audited(turn) or (tool and tool.once_per):  # A cancel must not come between the writes.
        await uninterrupted(_record_everywhere(turn, call, tool, finished))
    else:
        await turn.record(finished)
    if outcome == "ok" and call.started and call.started.key:
        await _settle_above(turn, call.started.key, content)


async def _record_everywhere(
    turn: Turn, call: CallState, tool: Tool | None, finished: CallFinished
) -> None:
    outcome = finished.outcome
    if is_audited(turn):
        reason = finished.text if finished.is_error else ""
        await audit(turn, call, outcome, reason, duration=finished.duration)
    if tool and tool.once_per and outcome not in ("ok", "unknown", "interrupted"):
        effect = call.started.effect if call.started else ""
        if not effect and outcome == "not_run":  # It may have been stopped just before its start.
            with suppress(checks.Refusal):
                effect = await checks.effect(checks.validate(turn, call, tool, checks.parse(call)))
        if effect:
            await EffectRecord(turn.shared_store, effect).remove(call.id)
    await turn.record(finished)


async def _settle_above(turn: Turn, key: str, content: tuple[Content, ...]) -> None:
    """A sub-agent's repeat under an earlier attempt's key settles that attempt for its parents."""
    for above in turn.lineage[1:]:
        for id, guard in list(above.state.guards.items()):
            if guard.repeatable and guard.started.idempotency_key == key:
                await above.record(CallResolved(id, content, by=""))


def _capped(
    turn: Turn, call: CallState, content: tuple[Content, ...]
) -> tuple[tuple[Content, ...], str | None]:
    limit, first = turn.config.max_result_chars, content[0]
    if len(content) == 1 and type(first) is Text and len(first.text) <= limit:
        return content, None
    content = tuple(
        block
        if isinstance(block, Text) or len(block.data) <= _MAX_MEDIA_BYTES
        else Text(f"[Too large to send: {block.label}]")
        for block in content
    )
    text = "\n".join(block.text for block in content if isinstance(block, Text))
    if len(text) <= limit:
        return content, None
    recall = turn.find(RECALL)  # One that is not deferred is the user's own, of the same name.
    note = f'Read them with {RECALL}(id="{call.id}").' if recall and recall.deferred else ""
    media = [block for block in content if not isinstance(block, Text)]
    return (Text(clip(text, limit, note)), *media), clip(text, _MAX_KEPT_CHARS)
