"""One step: take in what is new, ask the model, log its reply, and judge an answer."""

import re
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Container
from inspect import isawaitable
from itertools import count

from msgspec.structs import replace

from treadle.concurrency.callbacks import resolved
from treadle.errors import ContextOverflow, LimitReached, MediaRefused, ModelError, ToolError
from treadle.models import Request
from treadle.models.failures import TOO_MANY_IMAGES
from treadle.runtime.turn.guardrails import check_inputs, checked_output
from treadle.runtime.turn.turn import Turn, sender, taking
from treadle.sessions.fold import SETTLED
from treadle.types import CallId, File, HostedCall, Image, Message, Part, Reply, Text, ToolResult
from treadle.types import events as log
from treadle.types.data import new_id
from treadle.types.messages import media_in, text_of

_MAX_REPAIRS = 8
_MAX_MEDIA_BYTES = 22_000_000
"""As base64, these leave some room in the 32 MB that Anthropic takes in a request."""
_GO_ON = "Your reply was cut off. Go on from exactly where it stopped."


async def step(turn: Turn) -> None:
    if news := _news(turn):
        await turn.record(*news)
    if turn.progress.unchecked:
        await check_inputs(turn)
    if turn.state.has_media:
        await _fit_media(turn)
    for hook in turn.runtime.hooks.before_step:
        if (work := hook(turn)) is not None and isawaitable(work):
            await work
    began, private = time.perf_counter(), bool(turn.config.check_output)
    request, reply = await _ask(turn)
    if private:
        if not (checked := await _checked(turn, request, reply)):
            return
        reply = checked
    call_ids = tuple([CallId(f"call_{new_id()}") for _ in reply.tool_calls])
    replied = log.Replied(
        reply,
        call_ids,
        unfinished=not call_ids and _goes_on(turn, reply),
        forced_tool=request.forced_tool,
        duration=time.perf_counter() - began,
        private=private,
    )
    await turn.pipeline.log_reply(replied)
    if turn.caller.parent or turn.caller.payer:
        await turn.pass_up(reply.charge(replied.at), turn.config.name, True, replied.duration)
    if replied.unfinished:
        most = turn.config.max_continuations
        latest = turn.progress.replies[-most - 1 :]
        if sum(earlier.unfinished for earlier in latest) > most:
            raise _not_whole(turn)


async def _checked(turn: Turn, request: Request, reply: Reply) -> Reply | None:
    """A reply with only what the output checks pass, or `None` if the model is to try again.

    Anyone may read the log, so text that has not passed is never put there.
    """
    text, name, typed = reply.text or reply.refusal or "", turn.config.name, turn.runtime.output
    for _ in range(turn.config.max_continuations):
        if reply.finish_reason != "length" or reply.tool_calls:
            break
        await turn.spend(reply.charge(time.time()), name, step=True)
        more = [*request.messages, Message("assistant", text), Message("user", _GO_ON)]
        reply = await sender(turn, turn.model, None)(replace(request, messages=more, memo=None))
        text += reply.text
    if reply.tool_calls or reply.finish_reason == "pause" or not text.strip():
        parts = tuple(part for part in reply.parts if type(part) not in (Text, HostedCall))
        return replace(reply, parts=parts, refusal=None)
    try:
        if reply.finish_reason == "length":
            raise _not_whole(turn)
        passed = await checked_output(turn, typed.read(text) if typed else text)
        text = typed.rewritten(text, passed) if typed else passed
    except Exception as error:
        await turn.spend(reply.charge(time.time()), name, step=True)
        if not isinstance(error, ToolError):
            raise
        await turn.record(_sent_back(turn, error))
        return None
    return replace(reply, parts=(Text(text), *reply.images), refusal=None, finish_reason="stop")


def _sent_back(turn: Turn, error: ToolError) -> log.Reminded:
    if turn.progress.reminders.get("check", 0) >= turn.config.max_corrections:
        raise LimitReached(f"The model's answer still does not pass its checks: {error}")
    return log.Reminded(f"Your answer was not shown to the user. {error} Answer again.", "check")


def _not_whole(turn: Turn) -> LimitReached:
    return LimitReached(
        f"The answer is still not whole after {turn.config.max_continuations} continuations. "
        "Raise max_tokens or max_continuations."
    )


async def objection(turn: Turn) -> log.Reminded | None:
    """Why the turn may not end on its last reply."""
    progress = turn.progress
    reply = progress.replies[-1].reply
    if reply.finish_reason == "refusal" and (turn.runtime.output or not progress.text.strip()):
        said = progress.text.strip() or reply.raw_finish_reason
        raise ModelError(f"The model refused to answer ({said}). Rephrase the request.")
    if not (progress.text.strip() or reply.images):
        if progress.reminders.get("empty", 0) >= 2:
            raise ModelError("The model keeps giving empty replies. Try again, or another model.")
        return log.Reminded("Your reply was empty. Give your answer, or call a tool.", "empty")
    if turn.runtime.output:
        try:
            turn.runtime.output.read(progress.text)
            progress.text = turn.runtime.output.bare(progress.text)  # As `on_stop` hooks expect it.
        except ToolError as error:
            if progress.reminders.get("output", 0) >= turn.config.max_corrections:
                raise LimitReached(
                    f"The model's answer still does not fit the output type: {error} "
                    "Simplify the type, or raise max_corrections."
                ) from None
            problem = f"Your answer does not fit the schema. {error} Answer again, with JSON only."
            return log.Reminded(problem, "output")
    for hook in turn.runtime.hooks.on_stop:
        if reason := await resolved(hook(turn)):
            return reason if isinstance(reason, log.Reminded) else log.Reminded(reason, "stop")
    return None


def steers(turn: Turn) -> list[log.Event]:
    """Take the queued steers. One with other rights or its own model waits for its turn."""
    running = turn.progress.input
    return [
        event
        for queued in turn.state.queue.values()
        if queued.steer
        and queued.id not in turn.state.cancelled
        and (running.message or running.request)
        and queued.principal in (None, running.principal)
        and queued.own_model in ("", running.own_model)
        for event in taking(turn, queued)
    ]


def _news(turn: Turn) -> list[log.Event]:
    state = turn.state
    news: list[log.Event] = []
    if turn.progress.unfinished:
        last = state.transcript[-1]
        if type(last) is log.Replied and last.reply.finish_reason == "pause":
            return news  # The provider wants its reply back with nothing after it.
        if not (type(last) is log.Reminded and last.source == "continue"):
            news.append(log.Reminded(_GO_ON, "continue"))
    for started, outcome in state.settled:
        said = f"The outcome of an earlier call of {started.name} was unknown, and is now settled"
        news.append(log.Reminded(f"{said}. Its result: {text_of(outcome.content)}", SETTLED))
    return news + steers(turn) if state.queue else news


def _goes_on(turn: Turn, reply: Reply) -> bool:
    if reply.finish_reason == "length":
        return True
    test = turn.config.continue_when
    return test(reply) if test else reply.finish_reason == "pause"


async def _ask(turn: Turn) -> tuple[Request, Reply]:
    """Make the request, and again if it was refused for something that can be mended."""
    unseen = not (turn.caller.can_wait or turn.caller.listener or turn.runtime.hooks.on_stream)
    send = sender(turn, turn.model, None if unseen or turn.config.check_output else turn.emit)
    repairs = 0
    while True:
        if turn.setup is not turn.state.setup and turn.prefix.logged is not turn.state.setup:
            await turn.record(log.SettingsChanged(turn.prefix.logged))
        request = turn.request()
        try:
            return request, await send(request)
        except (ContextOverflow, MediaRefused) as error:
            repairs += 1
            if repairs == 1 and (answered := await _without_old_media(turn, error, send)):
                return answered
            if repairs > _MAX_REPAIRS or not await _mend(turn, error):
                raise


async def _mend(turn: Turn, error: ContextOverflow | MediaRefused) -> bool:
    if isinstance(error, MediaRefused):
        return await _drop_media(turn, error)
    for hook in turn.runtime.hooks.on_overflow:
        if await resolved(hook(turn, error)):
            return True
    return False


async def _without_old_media(
    turn: Turn, error: ModelError, send: Callable[[Request], Awaitable[Reply]]
) -> tuple[Request, Reply] | None:
    """Try with the newest attachments alone. The others leave history only if that helps."""
    history, request = turn.state.history, turn.request()
    places = [at for at, message in enumerate(history) for _ in media_in(message)]
    if type(error) is not MediaRefused or re.search(TOO_MANY_IMAGES, error.message) or not places:
        return None
    newest = min(places[-1], _last_reply(history))
    if not (changed := _with_notes(history, range(bisect_left(places, newest)))):
        return None
    messages = [*turn.setup.preamble, *(changed.get(at, it) for at, it in enumerate(history))]
    request = replace(request, messages=messages, stale_before=len(messages), memo=None)
    try:
        reply = await send(request)
    except (ContextOverflow, MediaRefused):
        return None
    await turn.record(log.Compacted(replace=changed, reason="media"))
    return request, reply


async def _fit_media(turn: Turn) -> None:
    """Leave the oldest attachments out of a request that would be too large, and load the rest.

    Those that the model has seen get half the room, so that its cache then holds for a while.
    """
    history = turn.state.history
    media = [(at, part) for at, message in enumerate(history) for part in media_in(message)]
    if sum(part.size for _, part in media) > _MAX_MEDIA_BYTES:
        answered, kept, dropped = _last_reply(history), 0, set()
        for number, (at, part) in reversed(list(enumerate(media))):
            room = _MAX_MEDIA_BYTES / (1 if at >= answered else 2)
            if kept and part.size and kept + part.size > room:
                dropped.add(number)
            kept += part.size
        if changed := _with_notes(history, dropped, "The request has no room for"):
            await turn.record(log.Compacted(replace=changed, reason="size"))
    await turn.log.load(*map(media_in, history))


async def _drop_media(turn: Turn, error: MediaRefused) -> bool:
    """Put notes in place of the images and files that the refusal most likely blames.

    Of too many images, that is the older half. Else it is what no reply has followed, or else all.
    """
    history = turn.state.history
    media = [(at, part) for at, message in enumerate(history) for part in media_in(message)]
    images = [number for number, (_, part) in enumerate(media) if type(part) is Image]
    answered = _last_reply(history)
    unseen = [number for number, (at, _) in enumerate(media) if at >= answered]
    older = images[: len(images) // 2] if re.search(TOO_MANY_IMAGES, error.message) else []
    if changed := _with_notes(history, set(older or unseen or range(len(media)))):
        await turn.record(log.Compacted(replace=changed, reason="media"))
    return bool(changed)


def _last_reply(history: list[Message]) -> int:
    return max((at for at, it in enumerate(history) if it.role == "assistant"), default=0)


def _with_notes(
    history: list[Message], dropped: Container[int], why: str = "The provider refused"
) -> dict[int, Message]:
    """The messages that change if the attachments with these numbers become notes."""
    numbers = count()

    def kept(part: Part) -> Part:
        if isinstance(part, ToolResult):
            return replace(part, content=tuple(map(kept, part.content)))
        if isinstance(part, Image | File) and next(numbers) in dropped:
            return Text(f"[{why} this attachment: {part.label}]")
        return part

    return {
        at: replace(message, content=parts)
        for at, message in enumerate(history)
        if (parts := tuple(map(kept, message.parts))) != message.parts
    }
