"""The end of every call: redact, cap, audit, log the result."""

from contextlib import suppress
from typing import Any

import msgspec

from treadle.concurrency.tasks import uninterrupted
from treadle.errors import ToolError, logger
from treadle.runtime.calls import checks
from treadle.runtime.calls.audit import audit, shown_as
from treadle.runtime.calls.checks import Job
from treadle.runtime.turn.guardrails import checked_output
from treadle.runtime.turn.turn import Turn
from treadle.sessions.effects import EffectRecord
from treadle.tools import Tool, ToolReturn
from treadle.tools.lossless import dumped
from treadle.tools.results import clip, to_content
from treadle.types import CallFinished, CallResolved, Content, Text
from treadle.types.events import GuardKind, Outcome

_WITHHELD = "The call ran, but its result did not pass a check, and the user has not seen it."
_MAX_KEPT_CHARS = 20_000_000
_MAX_MEDIA_BYTES = 20_000_000


async def finish(
    job: Job,
    outcome: Outcome,
    value: Any,
    *,
    duration: float = 0.0,
    guard: GuardKind | None = None,
    told: bool = False,
) -> None:
    """With `told`, the value is content that someone has handed in."""
    call, tool, exact = job.call, job.tool, None
    heard = not call.asked and bool(job.turn.progress.replies or job.turn.progress.input.request)
    encode = dumped if heard and tool and tool.ends_turn else job.terms.encode
    if heard and tool and tool.ends_turn and outcome == "ok" and not told:
        returned = value if isinstance(value, ToolReturn) else ToolReturn(value)
        try:  # Ahead of the log, which anyone may read.
            passed = await checked_output(job.turn, returned.value)
        except ToolError as error:
            return await finish(job, "ok", f"{_WITHHELD} {error}", duration=duration, told=True)
        except Exception:
            await finish(job, "ok", _WITHHELD, duration=duration, told=True)
            raise
        value = ToolReturn(passed, returned.sources)
    try:
        content = to_content(value, tool.redact_result if tool else ())
        if encode and outcome == "ok" and not (told or (tool and tool.redact_result)):
            exact = encode(value)
    except ToolError as error:
        logger.error("The result of %s cannot be converted", call.call.name, exc_info=error)
        if tool and tool.read_only:
            outcome, content = "error", (Text(str(error)),)
        else:  # An error would invite a repeat.
            outcome, guard = "unknown", "reworded"
            content = (Text(f"The tool ran, so do not repeat this call. {error}"),)
    content, full_text = _capped(job, content)
    if call.requested and heard and outcome != "waiting":
        shown = msgspec.json.encode(shown_as(call.call.arguments or {}, job.redact)).decode()
        content = (Text(f"[The approver changed the arguments to {clip(shown, 2000)}]\n"), *content)
    sources = tuple(value.sources) if isinstance(value, ToolReturn) else ()
    finished = CallFinished(
        call.id, call.call.name, outcome, content, full_text, sources, duration, guard, exact
    )
    if job.auditors or (tool and tool.once_per):  # A cancel must not come between the writes.
        await uninterrupted(_record_everywhere(job, finished))
    elif job.terms.hold and outcome == "ok" and call.started and not (call.started.key or told):
        job.held = finished
        job.turn.held.append(finished)
    else:
        await job.record(finished)
    if outcome == "ok" and call.started and call.started.key:
        await _settle_above(job.turn, call.started.key, content)


async def withhold(job: Job, tool: Tool, error: BaseException, duration: float) -> None:
    """End a call whose tool has returned, and whose result a check or a hook did not let by."""
    text = str(error) if isinstance(error, ToolError) else ""
    if not isinstance(error, ToolError):
        logger.error("The result of %s could not be checked", tool.name, exc_info=error)
    if tool.read_only:
        return await finish(job, "error", text or "The result is withheld.", duration=duration)
    text = f"The tool ran, so do not repeat this call. Its result is withheld. {text}".strip()
    if job.call.asked:  # Code would take this text for the result.
        return await finish(job, "unknown", text, duration=duration, guard="reworded")
    await finish(job, "ok", text, duration=duration, told=True)


async def _record_everywhere(job: Job, finished: CallFinished) -> None:
    outcome, tool = finished.outcome, job.tool
    if job.auditors:
        await audit(job, outcome, finished.text if finished.is_error else "", finished.duration)
    if tool and tool.once_per and outcome not in ("ok", "unknown", "interrupted"):
        if not job.effect and outcome == "not_run":  # A crash may have come just before its start.
            with suppress(checks.Refusal):
                checks.validate(job, tool)
                await checks.name_effect(job, tool)
        if job.effect:
            await EffectRecord(job.turn.shared_store, job.effect).remove(job.call.id)
    await job.record(finished)


async def _settle_above(turn: Turn, key: str, content: tuple[Content, ...]) -> None:
    """A sub-agent's repeat under an earlier attempt's key settles that attempt for its parents."""
    for above in turn.lineage[1:]:
        for id, guard in list(above.state.guards.items()):
            if guard.repeatable and guard.started.idempotency_key == key:
                await above.record(CallResolved(id, content, by=""))


def _capped(job: Job, content: tuple[Content, ...]) -> tuple[tuple[Content, ...], str | None]:
    turn = job.turn
    limit = max(turn.config.max_result_chars, job.tool.whole_up_to if job.tool else 0)
    if len(content) == 1 and type(first := content[0]) is Text and len(first.text) <= limit:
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
    note = " ".join(hook(turn, job.call.id) for hook in turn.runtime.hooks.on_clip)
    media = [block for block in content if not isinstance(block, Text)]
    return (Text(clip(text, limit, note)), *media), clip(text, _MAX_KEPT_CHARS)
