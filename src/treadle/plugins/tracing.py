"""OpenTelemetry spans for runs, requests and calls, under the GenAI conventions."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from treadle.errors import ToolError
from treadle.models import Request
from treadle.plugins.kit import Parked, clip, needs_extra, redacted, text_of, to_content
from treadle.runtime import Call, Host, Turn
from treadle.types import (
    AuditRecord,
    File,
    Image,
    Part,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter"}
_MAX_TEXT_CHARS = 30_000


class Tracing:
    """Spans named `invoke_agent`, `chat` and `execute_tool`.

    Args:
        content: Also record messages, arguments and results, redacted.
        tracer_provider: By default the global one.
    """

    def __init__(self, content: bool = False, tracer_provider: Any = None) -> None:
        with needs_extra("otel"):
            from opentelemetry import trace

        self._content = content
        self._kinds = trace.SpanKind
        self._tracer = trace.get_tracer("treadle", tracer_provider=tracer_provider)

    def setup(self, host: Host) -> None:
        host.around_turn(self._turn, below=True)
        host.around_request(self._request, below=True)
        host.around_call(self._call, below=True)
        agent = host.service("agent")

        @host.on_audit
        def refused(record: AuditRecord) -> None:
            # A call with a duration has its span already, and sub-agents trace their own.
            ended = record.outcome not in ("waiting", "started") and record.surface != "resolve"
            if ended and not record.duration and record.agent == agent.name:
                self._refused(record)

    async def _turn(self, turn: Turn, run: Callable[[], Awaitable[None]]) -> None:
        config, progress = turn.config, turn.progress
        earlier = len(progress.replies)
        known = {"gen_ai.agent.name": config.name}
        with self._span("invoke_agent", config.name, turn.session, known) as span:
            _set(span, "gen_ai.agent", description=config.description or None)
            _set(span, "enduser", id=turn.principal.id if turn.principal else None)
            _set(span, "treadle", surface=progress.input.options.surface)
            try:
                await run()
                _set(span, "treadle", status=progress.ended.status if progress.ended else "waiting")
            finally:
                if setup := turn.state.setup:  # A direct call of a tool may have no model.
                    span.set_attributes(_model(setup.model.provider, setup.model.name))
                if replies := [replied.reply for replied in progress.replies[earlier:]]:
                    _set_usage(span, sum((reply.usage for reply in replies), Usage()))

    async def _request(
        self, turn: Turn, request: Request, send: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        model = request.model or turn.setup.model
        where = _model(model.provider, model.name) | _server(model.base_url)
        with self._span("chat", model.name, turn.session, where) as span:
            if not span.is_recording():
                return await send(request)
            _set_request(span, turn, request)
            # A plugin may quote calls in a form in which their hidden fields cannot be found.
            content = self._content and not request.purpose
            if content:
                _set_input(span, turn, request)
            reply = await send(request)
            reason = _FINISH_REASONS.get(reply.finish_reason, reply.finish_reason)
            _set(span, "gen_ai.response", model=reply.model_id or None, finish_reasons=[reason])
            _set_usage(span, reply.usage)
            if content:
                said = {"role": "assistant", "parts": _parts(turn, reply.parts, _any_hidden(turn))}
                _set(span, "gen_ai.output", messages=_json([said | {"finish_reason": reason}]))
            return reply

    async def _call(self, call: Call, run: Callable[[], Awaitable[Any]]) -> Any:
        tool, context = call.tool, call.context
        with self._tool_span(tool.name, context.session, context.call_id) as span:
            content = self._content and span.is_recording()
            _set(span, "gen_ai.tool", description=tool.description or None)
            if content:
                arguments = redacted(tool.plain(call.arguments), tool.redact)
                _set(span, "gen_ai.tool.call", arguments=_json(arguments))
            result = await run()
            if content and not isinstance(result, Iterator):  # Reading one would use it up.
                with suppress(ToolError):  # The pipeline reports a result that cannot be converted.
                    text = text_of(to_content(result, tool.redact_result))
                    _set(span, "gen_ai.tool.call", result=_safe(text, tool.redact))
            return result

    def _refused(self, record: AuditRecord) -> None:
        with self._tool_span(record.tool[:200], record.session, record.call_id) as span:
            if record.outcome != "ok":
                _fail(span, record.outcome)
            if self._content and record.arguments is not None:
                _set(span, "gen_ai.tool.call", arguments=_json(record.arguments))

    @contextmanager
    def _tool_span(self, name: str, session: str, call_id: str) -> Iterator[Span]:
        with self._span("execute_tool", name, session, {"gen_ai.tool.name": name}) as span:
            _set(span, "gen_ai.tool", type="function")
            _set(span, "gen_ai.tool.call", id=call_id)
            yield span

    @contextmanager
    def _span(
        self, operation: str, subject: str, session: str, known: dict[str, Any]
    ) -> Iterator[Span]:
        """A sampler sees only what is `known` at the start."""
        known = known | {"gen_ai.operation.name": operation, "gen_ai.conversation.id": session}
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            kind=self._kinds.CLIENT if operation == "chat" else self._kinds.INTERNAL,
            attributes=known,
            record_exception=False,  # An exception's text may hold secrets.
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Parked:
                _set(span, "treadle", status="waiting")
                raise
            except BaseException as error:
                outcome = getattr(error, "outcome", "error")
                _fail(span, type(error).__name__ if outcome == "error" else str(outcome))
                raise


def _set(span: Span, prefix: str, **values: Any) -> None:
    span.set_attributes({f"{prefix}.{key}": it for key, it in values.items() if it is not None})


def _fail(span: Span, kind: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _model(provider: str, name: str) -> dict[str, Any]:
    provider = _PROVIDERS.get(provider, provider) or "_OTHER"
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": name}


def _server(base_url: str) -> dict[str, Any]:
    url = urlsplit(base_url)
    port = url.port or (443 if url.scheme == "https" else 80)
    return {"server.address": url.hostname, "server.port": port} if url.hostname else {}


def _set_request(span: Span, turn: Turn, request: Request) -> None:
    model = request.model or turn.setup.model
    _set(span, "treadle", purpose=request.purpose or None)
    settings = model.settings | request.settings
    sent = {
        name: getattr(settings, name) for name in ("temperature", "top_p", "max_tokens", "seed")
    }
    _set(span, "gen_ai.request", **sent, stop_sequences=settings.stop)
    _set(span, "gen_ai.output", type="json" if request.output_schema else None)


def _set_usage(span: Span, usage: Usage) -> None:
    _set(span, "gen_ai.usage", input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
    _set(span, "gen_ai.usage.cache_read", input_tokens=usage.cache_read_tokens or None)
    _set(span, "gen_ai.usage.cache_creation", input_tokens=usage.cache_write_tokens or None)


def _set_input(span: Span, turn: Turn, request: Request) -> None:
    hidden = _any_hidden(turn)
    if request.system:
        _set(
            span, "gen_ai", system_instructions=_json(_parts(turn, [Text(request.system)], hidden))
        )
    messages = [
        {"role": it.role, "parts": _parts(turn, it.parts, hidden)} for it in request.messages
    ]
    _set(span, "gen_ai.input", messages=_json(messages))


def _any_hidden(turn: Turn) -> list[str]:
    """Text may quote a call of any tool, as a compaction's notes do."""
    declared = (tool.redact for tool in turn.tools())
    return [name for it in declared for name in ([it] if isinstance(it, str) else it)]


def _parts(turn: Turn, parts: Sequence[Part], any_hidden: Sequence[str]) -> list[dict[str, Any]]:
    """Media go by their type alone, and a provider's opaque state not at all."""

    def hidden(name: str) -> Sequence[str]:
        return tool.redact if (tool := turn.find(name)) else ()

    shown: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text | Reasoning):
            kind = "text" if isinstance(part, Text) else "reasoning"
            shown.append({"type": kind, "content": _safe(part.text, any_hidden)})
        elif isinstance(part, Image | File):
            shown.append({"type": "text", "content": f"[{part.media_type}]"})
        elif isinstance(part, ToolCall):
            arguments = part.arguments and redacted(part.arguments, hidden(part.name))
            shown.append(
                {"type": "tool_call", "id": part.id, "name": part.name, "arguments": arguments}
            )
        elif isinstance(part, ToolResult):
            response = _safe(part.text, hidden(part.name))
            shown.append({"type": "tool_call_response", "id": part.call_id, "response": response})
    return shown


def _safe(text: str, hidden: Sequence[str] = ()) -> str:
    return clip(redacted({"": text}, hidden)[""], _MAX_TEXT_CHARS)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
