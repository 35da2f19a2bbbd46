"""One request from a prompt. No tool is run."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from time import time
from typing import Any

from treadle.errors import ConfigError, LimitReached, ModelError, unknown_name
from treadle.models.adapter import ModelAdapter
from treadle.models.model import Model, as_model
from treadle.models.request import Request
from treadle.prompts.components import Node, as_settings
from treadle.prompts.render import render
from treadle.types.data import SessionId
from treadle.types.live import LiveEvent, Retrying, TextDelta
from treadle.types.reply import Reply
from treadle.types.result import Result, Step
from treadle.types.settings import Settings


async def call(
    prompt: Node, model: Model | ModelAdapter | str | None = None, **options: Any
) -> Reply:
    """Make one request, and give the whole reply, with any calls that it asks for.

    Args:
        options: These override what the prompt sets: `strategy`, `force_tool`, `resolve_skills`,
            the fields of `Settings`, and the options of `Model`, such as `api_key`.
    """
    chosen, request = _prepare(prompt, model, **options)
    return await chosen.complete(request, None)


async def call_text(
    prompt: Node, model: Model | ModelAdapter | str | None = None, **options: Any
) -> str:
    """Like `call`, but give only the text. An answer that is refused or cut short raises."""
    return _whole_text(await call(prompt, model, **options))


async def stream_text(
    prompt: Node, model: Model | ModelAdapter | str | None = None, **options: Any
) -> AsyncGenerator[str, None]:
    """Like `call_text`, but yield the text as it arrives."""
    chosen, request = _prepare(prompt, model, **options)
    events: asyncio.Queue[LiveEvent | None] = asyncio.Queue()
    asking = asyncio.ensure_future(chosen.complete(request, events.put_nowait))
    asking.add_done_callback(lambda _: events.put_nowait(None))
    shown: list[str] = []
    retried = False
    try:
        while event := await events.get():
            # What was yielded cannot be taken back, so a retry is held until it can be compared.
            retried |= type(event) is Retrying and bool(shown)
            if type(event) is TextDelta and not retried:
                shown.append(event.text)
                yield event.text
        reply, so_far = asking.result(), "".join(shown)
        if retried and not reply.text.startswith(so_far):
            raise ModelError(
                "The reply broke off, and its retry began differently. Discard the text so far "
                "and ask again.",
                retryable=True,
            )
        if rest := reply.text[len(so_far) :]:
            yield rest
        _whole_text(reply)
    finally:
        asking.cancel()
        await asyncio.gather(asking, return_exceptions=True)


def _prepare(
    prompt: Node,
    model: Model | ModelAdapter | str | None,
    *,
    strategy: str | None = None,
    force_tool: str | None = None,
    resolve_skills: bool | str | Iterable[str] = (),
    **options: Any,
) -> tuple[Model, Request]:
    rendered = render(prompt, resolve_skills=resolve_skills)
    if not rendered.messages:
        raise ConfigError("The prompt has no message. Add a string or a Message('user', ...).")
    tools = tuple(tool.spec for tool in rendered.tools)
    names = [tool.name for tool in tools]
    if force_tool is not None and force_tool not in names:
        raise ConfigError(unknown_name("tool", force_tool, names))
    settings = {name: options.pop(name) for name in Settings.__struct_fields__ if name in options}
    request = Request(
        messages=rendered.messages,
        system=rendered.system,
        tools=tools,
        forced_tool=force_tool,
        strategy=strategy or rendered.strategy,
        settings=rendered.settings | as_settings(settings),
    )
    model = model or rendered.model or ("" if options.get("provider") else None)
    if isinstance(model, str):
        return Model(model, **options), request
    return as_model(model).replace(**options) if options else as_model(model), request


def _whole_text(reply: Reply) -> str:
    """A bare string cannot say that it is no answer, so that is raised."""
    error: ModelError | LimitReached
    if reply.finish_reason == "refusal":
        error = ModelError(f"The model refused: {reply.refusal or reply.raw_finish_reason}")
    elif reply.finish_reason in ("length", "pause"):
        error = LimitReached(
            "The reply stopped before its end. Raise max_tokens, or take the part that there "
            "is from this error's result.text."
        )
    elif not reply.text and not reply.tool_calls:
        error = ModelError("The model's reply is empty. Ask again.", retryable=True)
    else:
        return reply.text
    error.result = Result(
        status="failed",
        text=reply.text,
        output=None,
        session=SessionId(""),
        steps=(Step(reply, (), 0, time()),),
        charges=(reply.charge(),),
    )
    raise error
