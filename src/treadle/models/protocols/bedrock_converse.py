"""Amazon Bedrock's Converse."""

import re
from collections.abc import Sequence
from urllib.parse import quote

from msgspec import Raw, json

from treadle.errors import ConfigError, MediaRefused, ModelError
from treadle.models.arguments import read_arguments
from treadle.models.builder import Block, ReplyBuilder
from treadle.models.http.aws_events import AwsEvents
from treadle.models.protocols import anthropic, base
from treadle.models.protocols.base import Json, Parser, WireProtocol, present
from treadle.models.providers.target import Target
from treadle.models.providers.thinking import merged
from treadle.models.request import Request
from treadle.types import File, Image, Message, Opaque, Part, Reasoning, Text, ToolCall, ToolResult
from treadle.types.reply import FinishReason, Usage
from treadle.types.settings import ToolSpec

_FINISH: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "refusal",
    "content_filtered": "refusal",
    "refusal": "refusal",
}
# Any other format is named as the end of its media type is.
_FORMATS = {"jpg": "jpeg", "quicktime": "mov", "matroska": "mkv", "msword": "doc", "excel": "xls"}
_FORMATS |= {"document": "docx", "sheet": "xlsx", "plain": "txt", "markdown": "md"}
_NO_TOOL = ToolSpec("no_tool", "No tool is available. Do not call this.", {"type": "object"})


class ConverseParser(Parser):
    decode_event = decode_whole = json.Decoder(Json).decode

    def __init__(self, reply: ReplyBuilder) -> None:
        super().__init__(reply)
        self._blocks: dict[int, Block] = {}
        self._hosted: dict[int, tuple[Json, list[str]]] = {}

    def event(self, event: Json) -> None:
        if (index := event.get("contentBlockIndex")) is None:
            self._outcome(event)
        elif (delta := event.get("delta")) is not None:
            if text := delta.get("text"):
                self.reply.text(text)
            else:
                self._add(index, delta)
        elif "start" in event:
            self._start(index, event["start"])
        else:
            self._stop(index)

    def whole(self, body: Json) -> None:
        message = body.get("output", {}).get("message") or {}
        for index, content in enumerate(message.get("content") or ()):
            cited = content.get("citationsContent") or {}
            for each in (content, *cited.get("content", ())):
                if each.get("text"):
                    self.reply.text(each["text"])
            for citation in cited.get("citations") or ():
                self._add(index, {"citation": citation})
            if thought := content.get("reasoningContent"):
                self._add(index, {"reasoningContent": thought.get("reasoningText", thought)})
            self._start(index, content)
            self._stop(index)
        self._outcome(body)

    def _start(self, index: int, content: Json) -> None:
        call = content.get("toolUse")
        if call and call.get("type") != "server_tool_use":
            block = self.reply.call(call.get("name") or "", call.get("toolUseId") or "")
            block.opening = base.arguments_text(call.get("input"))
            self._blocks[index] = block
        elif hosted := call or content.get("toolResult"):
            hosted.setdefault(*(("input", {}) if call else ("content", [])))
            self.reply.opaque(content)
            self._hosted[index] = (hosted, [])

    def _add(self, index: int, delta: Json) -> None:
        reply, block = self.reply, self._blocks.get(index)
        piece = delta.get("toolUse", {}).get("input")
        if index in self._hosted:
            hosted, pieces = self._hosted[index]
            pieces.append(piece or "")
            hosted.get("content", []).extend(delta.get("toolResult", ()))
        elif piece:
            if block is None or block.kind != "call":  # They are kept in a call with no name.
                block = self._blocks[index] = reply.start("call")
            reply.arguments(block, piece)
        elif thought := delta.get("reasoningContent"):
            if "redactedContent" in thought:
                return reply.add(Reasoning("", thought))
            block = self._blocks[index] = block or reply.start("reasoning")
            if thought.get("text"):
                reply.write(block, thought["text"])
            if signature := thought.get("signature"):
                block.state = {"signature": (block.state or {}).get("signature", "") + signature}
        elif citation := delta.get("citation"):
            web = citation.get("location", {}).get("web", {})
            reply.source(web.get("url"), citation.get("title"))

    def _stop(self, index: int) -> None:
        self.reply.end(self._blocks.get(index))
        hosted, pieces = self._hosted.pop(index, ({}, []))
        if any(pieces):
            hosted["input"] = read_arguments("".join(pieces)) or {}
        if "input" in hosted:
            self.reply.hosted(hosted.get("toolUseId"), hosted.get("name", ""), hosted["input"])
        elif hosted:
            failed = hosted.get("status") == "error"
            self.reply.hosted_result(hosted.get("toolUseId"), hosted["content"], failed)

    def _outcome(self, event: Json) -> None:
        reply = self.reply
        if reason := event.get("stopReason"):
            if reason.startswith("malformed_"):
                raise ModelError(f"The model failed: {reason}.", status=200, retryable=True)
            reply.raw_finish_reason, reply.finish_reason = reason, _FINISH.get(reason, "stop")
            last = reply.blocks[-1] if reply.blocks else None
            if reason in _FINISH and type(last) is Block and not last.pieces:
                last.cut_off = True  # A call that comes in one piece is valid JSON even so.
        if counts := event.get("usage"):
            read = counts.get("cacheReadInputTokens") or 0
            written = counts.get("cacheWriteInputTokens") or 0
            given = counts.get("inputTokens", 0) + read + written
            reply.usage = Usage(given, counts.get("outputTokens", 0), read, written)
            self.ended = self.complete
        tier = event.get("serviceTier", {}).get("type")
        reply.metadata |= present(service_tier=tier, trace=event.get("trace"))


class Converse(WireProtocol):
    parser = ConverseParser
    alternating_roles = True

    def path(self, model: str, stream: bool) -> str:
        return f"/model/{quote(model, safe='')}/converse{'-stream' if stream else ''}"

    def framing(self, content_type: str) -> AwsEvents | None:
        return AwsEvents() if "amazon.eventstream" in content_type else None

    def tool(self, spec: ToolSpec) -> Json:
        described = present(name=spec.name, description=spec.description or None)
        return {"toolSpec": described | {"inputSchema": {"json": spec.parameters}}}

    def message(self, message: Message, target: Target) -> list[Json]:
        parts, mixes = message.parts, target.quirks.user_after_tool
        inner = [each for part in parts if type(part) is ToolResult for each in part.content]
        if message.role != "tool" or (mixes and File not in map(type, (*parts, *inner))):
            return [_turn("assistant" if message.role == "assistant" else "user", parts, mixes)]
        # Most models take nothing in or beside a result but its text, and Bedrock joins
        # neighbours of one role. So the rest follows a turn of the assistant's.
        results, shown = base.media_shown_after(message)
        rest = [_turn("assistant", [Text("(Go on.)")]), _turn("user", shown)] if shown else []
        return [_turn("user", results, mixes), *rest]

    def placed(self, item: Json, place: int) -> Json:
        for number, block in enumerate(item["content"]):
            if "document" in block:  # No two in a request may have one name.
                block["document"]["name"] += f" ({place}-{number})"
        return item

    def body(
        self, request: Request, target: Target, items: list[Raw], tools: list[Raw], stream: bool
    ) -> Json:
        settings, quirks = request.settings, target.quirks
        if settings.web_search:
            raise ConfigError("Treadle has no web_search on Bedrock. Use the WebSearch plugin.")
        system: list[Json] = [{"text": request.system}] if request.system.strip() else []
        if settings.cache and quirks.cache_marks:
            point = {"cachePoint": {"type": "default"}}
            system = system and [*system, point]
            if "nova" not in target.model:  # Nova refuses a point beside a call or a result.
                items = [*items[:-1], Raw(b"%s,%s]}" % (bytes(items[-1])[:-2], json.encode(point)))]
        if not tools and any(type(p) is ToolCall for m in request.messages for p in m.parts):
            tools = [Raw(json.encode(self.tool(_NO_TOOL)))]  # A history with calls needs some.
        choice = request.forced_tool and {"tool": {"name": request.forced_tool}}
        config = present(
            maxTokens=settings.max_tokens or quirks.default_max_tokens or None,
            temperature=settings.temperature,
            topP=settings.top_p,
            stopSequences=settings.stop or None,
        )
        return present(
            system=system or None,
            messages=items,
            toolConfig=present(tools=tools, toolChoice=choice) if tools else None,
            inferenceConfig=config or None,
        )

    def finish_body(self, body: Json) -> Json:
        """The model's own fields go in one place. Those of Converse have no underscore."""
        own = {key: body.pop(key) for key in [*body] if "_" in key or key == "thinking"}
        if "thinking" in own and (cap := body.get("inferenceConfig", {}).get("maxTokens")):
            own["thinking"] = anthropic.PROTOCOL.finish_body(own | {"max_tokens": cap})["thinking"]
        return merged({"additionalModelRequestFields": own}, body) if own else body

    def output_fields(self, schema: Json) -> Json | None:
        fields = anthropic.PROTOCOL.output_fields(schema)  # Bedrock has the same limits.
        if fields is None:
            return None
        text = json.encode(fields["output_config"]["format"]["schema"]).decode()
        structure = {"jsonSchema": {"name": "output", "schema": text}}
        return {"outputConfig": {"textFormat": {"type": "json_schema", "structure": structure}}}

    def is_bound(self, part: Part) -> bool:
        return type(part) is Reasoning


def _turn(role: str, parts: Sequence[Part], has_status: bool = True) -> Json:
    blocks = [block for part in parts if (block := _block(part, has_status))]
    if "text" not in (blocks or [{}])[-1] and File in map(type, parts):
        # A document needs text beside it, and a cache point may not come straight after one.
        blocks.append({"text": "(See the attachment.)"})
    return {"role": role, "content": blocks or [{"text": base.NO_OUTPUT}]}


def _block(part: Part, has_status: bool) -> Json | None:
    match part:
        case Text(text):
            return {"text": text} if text.strip() else None
        case ToolCall(id, name, arguments):
            return {"toolUse": {"toolUseId": id, "name": name, "input": arguments}}
        case ToolResult(id, _, content, is_error):
            status = "error" if is_error and has_status else None
            blocks = _turn("", content if status or not is_error else (Text("Error:"), *content))
            return {"toolResult": present(toolUseId=id, content=blocks["content"], status=status)}
        case Reasoning(text, state):
            signed = {"reasoningText": {"text": text, **(state or {})}}
            return {"reasoningContent": state if state and "redactedContent" in state else signed}
        case Opaque(state):
            return state
    assert isinstance(part, Image | File)
    if part.id or (part.url and not part.url.startswith("s3://")):
        raise MediaRefused("Bedrock fetches no URL but s3://. Give the image or file as data.")
    kind, _, subtype = part.media_type.lower().partition(";")[0].strip().partition("/")
    ending = re.split("[.-]", subtype)[-1]
    source = {"s3Location": {"uri": part.url}} if part.url else {"bytes": part.data}
    media = {"format": _FORMATS.get(ending, ending), "source": source}
    if kind in ("image", "video", "audio"):
        return {kind: media}
    name = " ".join(re.findall("[A-Za-z0-9]+", part.name or ""))[:100].strip()
    return {"document": media | {"name": name or "Document"}}


PROTOCOL = Converse()
