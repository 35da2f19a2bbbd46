"""The end of every call: redact, cap, log the result, audit."""

import re
from collections.abc import Iterator
from typing import Any

from treadle.concurrency.tasks import uninterrupted
from treadle.runtime.host import notify
from treadle.runtime.turn import Turn
from treadle.sessions.state import CallState
from treadle.tools import ToolReturn
from treadle.tools.redaction import redacted
from treadle.tools.results import clip, to_content
from treadle.types import AuditRecord, CallFinished, Content, Text
from treadle.types.events import Outcome

RECALL = "recall"
"""The tool that reads what was clipped, where a plugin provides it."""
_MAX_KEPT_CHARS = 20_000_000
_MAX_MEDIA_BYTES = 20_000_000


async def finish(
    turn: Turn, call: CallState, outcome: Outcome, value: Any, *, duration: float = 0.0
) -> None:
    tool = turn.tool_of(call)
    content = to_content(value, tool.redact_result if tool else ())
    content, full_text = _capped(turn, call, content)
    sources = tuple(value.sources) if isinstance(value, ToolReturn) else ()
    finished = CallFinished(call.id, call.call.name, outcome, content, full_text, sources, duration)
    for above in turn.lineage:
        if above.hooks.on_audit:  # A cancel must not come between the result and its record.
            return await uninterrupted(_record_and_audit(turn, call, finished))
    await turn.record(finished)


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


async def _record_and_audit(turn: Turn, call: CallState, finished: CallFinished) -> None:
    await turn.record(finished)
    tool = turn.tool_of(call)
    arguments = call.started.arguments if call.started else call.call.arguments
    # With no tool to say which fields are secret, all of them are.
    shown = arguments and redacted(arguments, tool.redact if tool else tuple(arguments))
    reason = clip(finished.text, 2000) if finished.is_error else ""
    for secret in _hidden(arguments, shown) if reason else ():  # An error may quote them.
        reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", reason)
    decisions = [asked.decision for asked in call.requests if asked.asked.binding]
    record = AuditRecord(
        time=finished.at,
        surface=turn.lineage[-1].progress.input.options.surface,
        agent=turn.config.name,
        principal=turn.principal.id if turn.principal else None,
        session=turn.session,
        call_id=call.id,
        tool=call.call.name,
        arguments=shown,
        outcome=finished.outcome,
        reason=reason,
        approver=decisions[-1].by if decisions and decisions[-1] else None,
        duration=finished.duration,
    )
    listeners = [listener for above in turn.lineage for listener in above.hooks.on_audit]
    await notify(tuple(dict.fromkeys(listeners)), record)


def _hidden(value: Any, shown: Any) -> Iterator[str]:
    """The values that redaction has taken out."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            same_shape = type(shown) is type(value) and len(shown) == len(value)
            yield from _hidden(value[key], shown[key] if same_shape else None)
    elif value != shown and value not in ("", None):
        yield str(value)
