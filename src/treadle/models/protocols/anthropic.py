"""Anthropic Messages."""

import re
from typing import Any, ClassVar

from msgspec import Raw, Struct, json

from treadle.errors import ConfigError, ModelError
from treadle.models.arguments import read_arguments
from treadle.models.builder import Block, ReplyBuilder
from treadle.models.failures import failure
from treadle.models.protocols.base import (
    NO_OUTPUT,
    Json,
    Parser,
    WireProtocol,
    arguments_text,
    cache_mark,
    present,
    refused,
    search_fields,
    with_options,
)
from treadle.models.providers.target import Target
from treadle.models.providers.thinking import CLAUDE
from treadle.models.request import Request
from treadle.models.schemas import object_root, strict
from treadle.types.hosted import HostedMCP
from treadle.types.messages import (
    HostedCall,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from treadle.types.reply import FinishReason, Usage
from treadle.types.settings import Settings, ToolSpec

_WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
_MCP_BETA = "mcp-client-2025-11-20"
_BESIDE_TOTALS = ("compaction", "advisor_message")
_MIN_BUDGET = 1024
_MAX_UNIONS = 16  # In an output schema, before Claude 5.6.
_FINISH: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "pause",
}


class Delta(Struct, gc=False):
    text: str | None = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None
    citation: Json | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    stop_details: Json | None = None
    container: Json | None = None
    content: Any = None
    encrypted_content: Any = None


class Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: Delta | None = None
    content_block: Json | None = None
    message: Any = None
    usage: Json | None = None
    error: Any = None


class AnthropicParser(Parser):
    decode_event = json.Decoder(Event).decode
    decode_whole = json.Decoder(Json).decode

    def __init__(self, reply: ReplyBuilder) -> None:
        super().__init__(reply)
        self._blocks: dict[int, Block] = {}
        self._server_blocks: dict[int, tuple[Json, list[str]]] = {}
        self._counts: Json = {}
        self._unstreamed: Block | None = None

    def event(self, event: Event) -> None:
        kind, delta = event.type, event.delta
        if kind == "content_block_delta" and delta:
            if delta.text:
                self.reply.text(delta.text)
            elif delta.partial_json:
                if event.index in self._server_blocks:
                    self._server_blocks[event.index][1].append(delta.partial_json)
                else:
                    self.reply.arguments(self._call_at(event.index), delta.partial_json)
            elif delta.thinking:
                self.reply.reasoning(delta.thinking)
            elif event.index in self._server_blocks:  # A compaction comes whole, in one delta.
                fields = present(content=delta.content, encrypted_content=delta.encrypted_content)
                self._server_blocks[event.index][0].update(fields)
            else:
                self._annotate(self._blocks.get(event.index), delta)
        elif kind == "content_block_start" and event.content_block:
            self._start(event.index, event.content_block)
        elif kind == "content_block_stop":
            if given := (event.content_block or {}).get("input"):
                self._restate(event.index, given)
            self._stop(event.index)
        elif kind == "message_start" and isinstance(event.message, dict):
            if not self.reply.blocks:
                self._message(event.message)
            elif event.message.get("id") != self.reply.metadata.get("id") and not self.ended:
                # A gateway has retried, and joined the new reply to what there was of the old.
                raise ModelError("The reply began again half-way.", status=200, retryable=True)
        elif kind == "message_delta":
            self._count(event.usage)
            if delta:
                self._outcome({name: getattr(delta, name) for name in Delta.__struct_fields__})
        elif kind == "message_stop":
            self.ended = True
            self.reply.finish_reason = self.reply.finish_reason or "stop"
        elif kind == "error" or event.error:
            raise failure({"error": event.error or event.message})
        else:
            self.pings += 1

    def whole(self, body: Json) -> None:
        if body.get("error"):
            raise failure(body)
        self.ended = isinstance(body.get("content"), list)
        self._message(body)

    def finish(self) -> None:
        for index in [*self._server_blocks]:
            self._stop(index)
        super().finish()

    def _message(self, message: Json) -> None:
        self.reply.model_id = message.get("model") or ""
        self.reply.metadata |= present(id=message.get("id"))
        self._count(message.get("usage"))
        for index, block in enumerate(message.get("content") or ()):
            self._start(index, block)
            self._stop(index)
        self._outcome(message)

    def _start(self, index: int, content: Json) -> None:
        reply, kind = self.reply, content.get("type")
        if kind == "text":
            block = self._blocks[index] = reply.start("text")
            reply.text(content.get("text") or "")
            for citation in content.get("citations") or ():
                self._annotate(block, Delta(citation=citation))
        elif kind == "thinking":
            block = self._blocks[index] = reply.start("reasoning")
            block.state = {"signature": content.get("signature") or ""}
            reply.reasoning(content.get("thinking") or "")
        elif kind == "redacted_thinking":
            reply.add(Reasoning("", content))
        elif kind == "tool_use":
            block = self._blocks[index] = reply.call(
                content.get("name") or "", content.get("id") or ""
            )
            block.opening = arguments_text(content.get("input"))
            self._server_blocks.pop(index, None)
            if (content.get("caller") or {}).get("type", "direct") != "direct":
                block.state = {"caller": content["caller"]}
        else:
            reply.opaque(content)
            self._server_blocks[index] = (content, [])
            if kind == "web_search_tool_result" and isinstance(content.get("content"), list):
                for result in content["content"]:
                    reply.source(result.get("url"), result.get("title"))

    def _call_at(self, index: int) -> Block:
        """Arguments at an index where no call began are kept in a call with no name."""
        block = self._blocks.get(index)
        if block is None or block.kind != "call":
            block = self._blocks[index] = self.reply.start("call")
        return block

    def _restate(self, index: int, arguments: object) -> None:
        if index not in self._server_blocks:
            self.reply.whole_arguments(self._call_at(index), arguments_text(arguments))

    def _annotate(self, block: Block | None, delta: Delta) -> None:
        if block and delta.signature:
            block.state = {"signature": (block.state or {}).get("signature", "") + delta.signature}
        if block and delta.citation:
            block.state = block.state or {"citations": []}
            block.state["citations"].append(delta.citation)
            self.reply.source(delta.citation.get("url"), delta.citation.get("title"))

    def _stop(self, index: int) -> None:
        if block := self._blocks.get(index):
            if not block.pieces:
                self._unstreamed = block
            self.reply.end(block)
        elif index in self._server_blocks:
            content, pieces = self._server_blocks.pop(index)
            if pieces:
                content["input"] = read_arguments("".join(pieces)) or {}
            if content.get("type") in ("server_tool_use", "mcp_tool_use"):
                self.reply.hosted(content.get("id"), content.get("name", ""), content.get("input"))
            elif id := content.get("tool_use_id"):
                result = content.get("content")
                kind = result.get("type", "") if type(result) is dict else ""
                failed = bool(content.get("is_error")) or kind.endswith("_error")
                self.reply.hosted_result(id, _legible(result), failed)

    def _count(self, usage: Json | None) -> None:
        counts = self._counts  # Later counts are totals, and may leave some out.
        counts |= present(**usage or {})
        self.reply.usage = _usage(counts)
        # The totals leave out the server's own compaction, and any model that it consults.
        steps = [it for it in counts.get("iterations", ()) if it.get("type") in _BESIDE_TOTALS]
        self.reply.hosted_usage = [(it.get("model") or "", _usage(present(**it))) for it in steps]
        if counts.get("speed", "standard") != "standard":
            self.reply.metadata["speed"] = counts["speed"]

    def _outcome(self, fields: Json) -> None:
        reply, reason = self.reply, fields.get("stop_reason")
        if reason == "schema_enforcement_failed":
            raise ModelError(f"The reply must be discarded: {reason}.", status=200, retryable=True)
        if reason:
            reply.raw_finish_reason, reply.finish_reason = reason, _FINISH.get(reason, "stop")
        if reply.finish_reason in ("length", "refusal") and self._unstreamed:
            # A call that comes in one piece is a valid object even if it was cut off.
            self._unstreamed.cut_off |= self._unstreamed is reply.blocks[-1]
        if reason == "refusal":
            reply.refusal = (fields.get("stop_details") or {}).get("explanation") or ""
        for name in ("stop_sequence", "stop_details", "container"):
            if fields.get(name):
                reply.metadata[name] = fields[name]
        if container := (fields.get("container") or {}).get("id"):
            reply.opaque({"container": container})


def _usage(counts: Json) -> Usage:
    read = counts.get("cache_read_input_tokens", 0)
    written = counts.get("cache_creation_input_tokens", 0)
    return Usage(
        counts.get("input_tokens", 0) + read + written,
        counts.get("output_tokens", 0),
        read,
        written,
        counts.get("server_tool_use", {}).get("web_search_requests") or 0,
        counts.get("cache_creation", {}).get("ephemeral_1h_input_tokens") or 0,
    )


def _legible(result: Any) -> Any:
    """A hosted call's result, less what is encrypted."""
    if type(result) is dict:
        return {key: _legible(it) for key, it in result.items() if "encrypted" not in key}
    return list(map(_legible, result)) if type(result) is list else result


class Anthropic(WireProtocol):
    hosts_as = "anthropic"
    parser = AnthropicParser
    thinking = CLAUDE
    strict_fields: ClassVar[Json] = {"strict": True}
    eager_fields: ClassVar[Json] = {"eager_input_streaming": True}
    alternating_roles = True

    def path(self, model: str, stream: bool) -> str:
        return "/messages"

    def headers(self) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"}  # The one that compatible servers know.

    def hosted_headers(self, headers: dict[str, str], settings: Settings) -> dict[str, str]:
        if HostedMCP not in map(type, settings.hosted_tools or ()):
            return headers
        name = next((it for it in headers if it.lower() == "anthropic-beta"), "anthropic-beta")
        return headers | {name: ",".join(filter(None, (headers.get(name), _MCP_BETA)))}

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-api-key": key, **super().key_headers(key)}

    def tool(self, spec: ToolSpec) -> Json:
        return {"name": spec.name, "description": spec.description, "input_schema": spec.parameters}

    def message(self, message: Message, target: Target) -> list[Json]:
        role = "assistant" if message.role == "assistant" else "user"
        return [{"role": role, "content": _blocks(message.parts)}]

    def body(
        self, request: Request, target: Target, items: list[Raw], tools: list[Raw], stream: bool
    ) -> Json:
        settings = request.settings
        if settings.web_search and any(tool.name == "web_search" for tool in request.tools):
            raise ConfigError(
                "Claude's own search is named web_search, and so is one of the tools. "
                "Turn the web_search setting off, or rename or remove that tool."
            )
        system: Any = request.system or None
        if system and settings.cache:  # A mark of its own, which other conversations can hit.
            system = [{"type": "text", "text": system, **cache_mark(settings)}]
        body = present(
            model=target.model,
            max_tokens=settings.max_tokens or target.quirks.default_max_tokens,
            system=system,
            messages=items,
            tools=[*tools, _WEB_SEARCH | search_fields(settings)]
            if settings.web_search
            else tools or None,
            tool_choice=request.forced_tool and {"type": "tool", "name": request.forced_tool},
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop_sequences=settings.stop or None,
            stream=stream or None,
        )
        return body | cache_mark(settings) if settings.cache else body

    def finish_body(self, body: Json) -> Json:
        thinking, cap = body.get("thinking") or {}, body.get("max_tokens", 0)
        if thinking.get("budget_tokens", -1) < cap:
            return body
        # The budget must be below the cap, which the user chose and so is kept.
        lowered = thinking | {"budget_tokens": max(cap // 2, _MIN_BUDGET)}
        return body | {"thinking": lowered if cap > _MIN_BUDGET else {"type": "disabled"}}

    def output_fields(self, schema: Json) -> Json | None:
        root = object_root(schema)
        closed = root and strict(root)
        if not closed or len(re.findall(rb'"anyOf"|"type":\[', json.encode(closed))) > _MAX_UNIONS:
            return None
        return {"output_config": {"format": {"type": "json_schema", "schema": closed}}}

    def is_bound(self, part: Part) -> bool:
        if type(part) is Opaque:  # These are refused once their server or their tools have gone.
            names = (str(part.state.get(key)) for key in ("type", "name"))
            return any(name.startswith(("mcp_", "tool_search_tool")) for name in names)
        return type(part) is Reasoning

    def resume(self, request: Request, target: Target) -> Request:
        # Code that runs on the server, and is waiting, goes on only in its own container.
        last = next((each for each in reversed(request.messages) if each.role != "tool"), None)
        # Any other code gets the latest one too, with its files, until that is refused.
        earlier = request.messages[request.stale_before :] if request.settings.hosted_tools else ()
        for message in reversed([*earlier, last] if last else earlier):
            for part in message.parts if message.origin.startswith(target.origin) else ():
                if type(part) is Opaque and "container" in part.state:
                    return with_options(request, part.state)
        return request

    def abandoned(self, parts: list[Part]) -> list[Part]:
        states = [part.state for part in parts if type(part) is Opaque]
        answered = [state.get("tool_use_id") for state in states]
        waiting = [
            s for s in states if s.get("type") == "server_tool_use" and s.get("id") not in answered
        ]
        return [part for part in parts if not (type(part) is Opaque and part.state in waiting)]


def _blocks(parts: tuple[Part, ...]) -> list[Json]:
    blocks = [block for part in parts if (block := _block(part))]
    return blocks or [{"type": "text", "text": NO_OUTPUT}]


def _block(part: Part) -> Json | None:
    match part:
        case Text(text, state):
            return {"type": "text", "text": text, **(state or {})} if text.strip() else None
        case ToolResult(id, _, content, is_error):
            result = {"type": "tool_result", "tool_use_id": id, "content": _blocks(content)}
            return result | {"is_error": True} if is_error else result
        case ToolCall(id, name, arguments, state=state):
            return {"type": "tool_use", "id": id, "name": name, "input": arguments, **(state or {})}
        case Reasoning(text, state):
            is_redacted = state and "data" in state
            return state if is_redacted else {"type": "thinking", "thinking": text, **(state or {})}
        case Opaque(state):
            return state if "type" in state else None
        case HostedCall():
            return None
    if part.media_type.startswith("audio/"):
        raise refused(part, "Claude takes no audio")
    source = {"type": "base64", "media_type": part.media_type, "data": part.data}
    kind = "image" if part.media_type.startswith("image/") else "document"
    if part.id:
        if not part.media_type.startswith(("image/", "application/pdf", "text/plain")):
            return {"type": "container_upload", "file_id": part.id}  # Only code can read it.
        source = {"type": "file", "file_id": part.id}
    return {"type": kind, "source": {"type": "url", "url": part.url} if part.url else source}


PROTOCOL = Anthropic()
