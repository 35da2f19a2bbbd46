"""What to change when a provider refuses something that Treadle chose.

No table of models stays true, so a refusal is read for what it blames. A change counts only if
it alters the request. The user's raw options are written last, so none of them is ever undone.
"""

import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from msgspec.structs import replace

from treadle.errors import ModelError, logger
from treadle.models.http.endpoint import Endpoint
from treadle.models.providers import thinking
from treadle.models.providers.target import find_target
from treadle.models.request import Backend, Request
from treadle.models.strategies import Strategy
from treadle.types.reply import Reply

MAX_CHANGES = 6
# "Container is expired", "Items are not persisted when `store` is set to false"
_GONE = r"(?i)container.{0,80}(expired|not found)|not persisted"

Forms = Iterator[tuple[Endpoint, Request]]
Change = dict[str, Any] | Callable[[Endpoint, Request, str], Forms]
"""New quirks, or a function of the refusal's words that gives other forms, the best first."""


def _without_old_reasoning(endpoint: Endpoint, request: Request, _: str) -> Forms:
    yield endpoint, replace(request, stale_before=len(request.messages))


def _without_old_signatures(endpoint: Endpoint, request: Request, words: str) -> Forms:
    return _without_old_reasoning(_with_quirks(endpoint, {"bound_state": True}), request, words)


def _on_responses(endpoint: Endpoint, request: Request, _: str) -> Forms:
    target, settings = endpoint.target, request.settings
    if endpoint.options.get("protocol") or settings.stop or settings.seed is not None:
        return  # The user chose Chat, or something that only Chat has.
    model, url = target.model, target.base_url
    if deployment := re.match(r"(.*/openai)/deployments/([^/?]+)", url):  # Azure's has only Chat.
        model, url = deployment[2], f"{deployment[1]}/v1"
    moved = find_target(model, target.provider.name, "openai-responses", url)
    yield endpoint.with_target(moved), request


def _at_another_level(endpoint: Endpoint, request: Request, words: str) -> Forms:
    """The nearest levels, or those that the refusal names. Only `off` may go unsaid."""
    if not (level := thinking.thinking_level(request.settings.thinking)):
        return
    nearest = thinking.nearest({"off": "minimal", "on": "medium"}.get(level, level))
    others = [each for each in nearest if each != level]
    named = [each for each in others if re.search(rf"\b{each}\b", words)]
    for other in (*named, *others[:2], *([None] if level == "off" else ())):
        levels = endpoint.target.quirks.thinking_levels | {level: other}
        yield _with_quirks(endpoint, {"thinking_levels": levels}), request


_REFUSALS: tuple[tuple[str, Change], ...] = (
    # "Invalid `signature` in `thinking` block", "The encrypted content could not be verified"
    (r"thinking`? block|encrypted.content|of type 'reasoning'|'rs_", _without_old_reasoning),
    # "Invalid thought signature", "Corrupted thought signature"
    (r"thought.?signature", _without_old_signatures),
    (_GONE, _without_old_reasoning),
    # "To use function tools, use /v1/responses or set reasoning_effort to 'none'"
    (r"v1/responses|responses (api|endpoint)", _on_responses),
    # "Encrypted content is not supported with this model"
    (r"encrypted.content|\binclude\b", {"encrypted_reasoning": False}),
    (r"action\.sources|\binclude\b", {"search_sources": False}),
    (r"stream_options|include_usage|tool_stream", {"stream_fields": {}}),
    # "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead"
    (r"use .max_completion_tokens", {"max_tokens_field": "max_completion_tokens"}),
    (r"max_completion_tokens", {"max_tokens_field": "max_tokens"}),
    (r"\bdeveloper\b", {"developer_message": False}),
    (r"prompt_cache_key", {"cache_key": False}),
    (r"eager_input_streaming", {"eager_input": False}),
    (r"property keys should match", {"plain_properties": True}),
    # "Invalid schema for function", "Schema is too complex for compilation"
    (r"\bstrict\b|schema|grammar", {"strict_tools": 0}),
    (r"response(_format|.?mime)|output(_config\.format|config)", {"structured_output": "never"}),
    (r"cachepoint|prompt caching", {"cache_marks": False}),
    (r"adaptive thinking is not supported|tag 'adaptive'", {"thinking": thinking.CLAUDE_BUDGET}),
    (r"thinking\.type\.enabled", {"thinking": thinking.CLAUDE}),
    (r"thinking.?level is not supported", {"thinking": thinking.GEMINI_BUDGET}),
    (r"thinking.?budget is not supported", {"thinking": thinking.GEMINI}),
    # "does not support effort level 'xhigh'", "Reasoning is mandatory", "Budget 0 is invalid"
    (r"effort|reasoning|thinking|budget|supported values", _at_another_level),
)


def _with_quirks(endpoint: Endpoint, changes: dict[str, Any]) -> Endpoint:
    target = endpoint.target
    return endpoint.with_target(replace(target, quirks=replace(target.quirks, **changes)))


def _forms(endpoint: Endpoint, request: Request, words: str) -> Forms:
    for pattern, change in _REFUSALS:
        if re.search(pattern, words):
            if callable(change):
                yield from change(endpoint, request, words)
            else:
                yield _with_quirks(endpoint, change), request


async def mended(
    refusal: ModelError,
    endpoint: Backend,
    strategy: Strategy,
    request: Request,
    send: Callable[[Backend, Strategy, Request], Awaitable[Reply]],
) -> tuple[Backend, Reply]:
    """The reply to a changed request, and the endpoint that makes the same changes unasked."""
    stale_before = request.stale_before
    tried: list[object] = []
    while type(refusal) is ModelError and len(tried) < MAX_CHANGES:
        is_gone = refusal.status == 404 and re.search(_GONE, refusal.message)
        if not (isinstance(endpoint, Endpoint) and (refusal.status in (400, 422) or is_gone)):
            break
        tried.append(endpoint.prepare(strategy.encode(request), request))
        for other, changed in _forms(endpoint, request, refusal.message.lower()):
            if other.prepare(strategy.encode(changed), changed) not in tried:
                endpoint, request = other, changed
                break
        else:
            break
        logger.info("%s Sending the request in another form.", refusal)
        try:
            reply = await send(endpoint, strategy, request)
            return endpoint, replace(reply, reasoning_reset=request.stale_before != stale_before)
        except ModelError as error:
            if error.status in (404, 405):  # The host has no such path, which is not the cause.
                break
            refusal = error
    raise refusal
