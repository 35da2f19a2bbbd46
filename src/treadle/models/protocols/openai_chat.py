"""OpenAI Chat Completions, and the many servers that imitate it: requests."""

from typing import ClassVar
from zlib import crc32

from msgspec import Raw, json

from treadle.errors import ConfigError
from treadle.models.arguments import to_json
from treadle.models.protocols.base import (
    NO_OUTPUT,
    UNSIGNED,
    Json,
    WireProtocol,
    cache_mark,
    data_url,
    joined_text,
    media_shown_after,
    openai_format,
    refused,
    search_fields,
)
from treadle.models.protocols.openai_chat_parser import ChatParser
from treadle.models.protocols.think_tags import CLOSE, OPEN
from treadle.models.providers.target import Target
from treadle.models.providers.thinking import CHAT, merged
from treadle.models.request import Request
from treadle.types.messages import File, Image, Message, Part, Reasoning, Text, ToolCall
from treadle.types.settings import ToolSpec

_AUDIO = {"mpeg": "mp3", "wave": "wav", "vnd.wave": "wav", "mp4": "m4a"}


class OpenAIChat(WireProtocol):
    parser = ChatParser
    thinking = CHAT
    strict_fields: ClassVar[Json] = {"function": {"strict": True}}

    def path(self, model: str, stream: bool) -> str:
        return "/chat/completions"

    def tool(self, spec: ToolSpec) -> Json:
        function = {"name": spec.name, "description": spec.description}
        return {"type": "function", "function": function | {"parameters": spec.parameters}}

    def message(self, message: Message, target: Target) -> list[Json]:
        if message.role == "assistant":
            return [_assistant(message.parts, target)]
        results, shown = media_shown_after(message)
        items: list[Json] = []
        for result in results:
            items.append({"role": "tool", "tool_call_id": result.call_id, "content": result.text})
        if shown:
            if items and not target.quirks.user_after_tool:
                items.append({"role": "assistant", "content": "I have the results."})
            items.append({"role": "user", "content": _user_content(shown, target)})
        return items

    def body(
        self, request: Request, target: Target, items: list[Raw], tools: list[Raw], stream: bool
    ) -> Json:
        settings, quirks = request.settings, target.quirks
        system = [{"role": "system", "content": request.system}] if request.system else []
        messages: list[Json | Raw] = [*system, *items]
        if settings.cache and quirks.cache_marks and items:
            mark = cache_mark(settings)
            messages[: len(system)] = [_marked(message, mark) for message in system]
            messages[-1] = _marked(json.decode(items[-1]), mark)
        body: Json = {"model": target.model, "messages": messages}
        if settings.cache and quirks.cache_key and items:  # Conversations that open alike share it.
            opening = crc32(memoryview(items[0])[:1024], crc32(to_json(request.system)))
            body["prompt_cache_key"] = f"{opening:08x}"
        if tools:
            body["tools"] = tools
        if settings.temperature is not None:
            body["temperature"] = settings.temperature
        if settings.top_p is not None:
            body["top_p"] = settings.top_p
        if settings.stop:
            body["stop"] = settings.stop
        if settings.max_tokens is not None:
            body[quirks.max_tokens_field] = settings.max_tokens
        if settings.seed is not None:
            body[quirks.seed_field] = settings.seed
        if request.forced_tool:
            body["tool_choice"] = {"type": "function", "function": {"name": request.forced_tool}}
        if stream:
            body["stream"] = True
            body |= quirks.stream_fields
        if settings.web_search:
            if quirks.web_search_fields is None:
                raise ConfigError(
                    f"web_search does not work with {target.provider.name}. "
                    "Turn it off, and give the agent a search tool."
                )
            body = merged(body, quirks.web_search_fields)
            if fields := search_fields(settings):
                if "web_search_options" not in body:  # A filter must not be dropped unseen.
                    raise ConfigError(f"On {target.provider.name}, give search fields in options=.")
                body["web_search_options"] = fields
        return body

    def output_fields(self, schema: Json) -> Json | None:
        described = openai_format(schema)
        return described and {"response_format": {"type": "json_schema", "json_schema": described}}

    def grammar_fields(self, schema: Json) -> Json | None:
        described = {"name": "output", "schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": described}}

    def is_bound(self, part: Part) -> bool:
        # Gateways relay Anthropic's signatures.
        details = type(part) is Reasoning and part.state and part.state.get("reasoning_details")
        return any("anthropic" in str(detail.get("format")) for detail in details or ())


def _user_content(parts: list[Part], target: Target) -> str | list[Json]:
    if all(type(part) is Text for part in parts):
        return joined_text(parts)
    content: list[Json] = []
    for part in parts:
        if type(part) is Text:
            content.append({"type": "text", "text": part.text})
        elif type(part) is Image:
            if part.id:
                raise refused(part, "Chat takes no image by its id")
            content.append({"type": "image_url", "image_url": {"url": data_url(part)}})
        elif type(part) is File and part.id:
            content.append({"type": "file", "file": {"file_id": part.id}})
        elif type(part) is File and part.media_type.startswith("audio/"):
            kind = part.media_type.partition(";")[0].removeprefix("audio/").removeprefix("x-")
            audio = {"data": part.url or part.data, "format": _AUDIO.get(kind, kind)}
            content.append({"type": "input_audio", "input_audio": audio})
        elif type(part) is File and target.quirks.document_urls:
            content.append({"type": "document_url", "document_url": data_url(part)})
        elif type(part) is File:
            file = {"filename": part.name or "file.pdf", "file_data": data_url(part)}
            content.append({"type": "file", "file": file})
    return content


def _assistant(parts: tuple[Part, ...], target: Target) -> Json:
    """Reasoning goes back in the field that it came in."""
    item: Json = {"role": "assistant"}
    text = ""
    calls: list[Json] = []
    thoughts: list[Json] = []
    for part in parts:
        if type(part) is Text:
            text += part.text
        elif type(part) is ToolCall:
            function = {"name": part.name, "arguments": to_json(part.arguments).decode()}
            call = {"id": part.id, "type": "function", "function": function}
            calls.append(call | part.state if part.state else call)
        elif type(part) is Reasoning and part.state:
            item |= part.state
            field = item.pop("field", None)
            if field == OPEN:
                text += f"{OPEN}{part.text}{CLOSE}\n\n"
            elif field == "content":
                thinking = [{"type": "text", "text": part.text}]
                thoughts.append({"type": "thinking", "thinking": thinking})
            elif field:
                item[field] = item.get(field, "") + part.text
    if thoughts:
        item["content"] = [*thoughts, {"type": "text", "text": text}] if text else thoughts
    else:
        item["content"] = text or (None if calls else NO_OUTPUT)
    if calls:
        item["tool_calls"] = calls
        if target.quirks.signed_calls and "extra_content" not in item:
            unsigned = {"google": {"thought_signature": UNSIGNED}}
            calls[0].setdefault("extra_content", unsigned)
    if target.quirks.needs_reasoning:
        item.setdefault("reasoning_content", " ")  # DeepSeek V4 Pro has refused an empty one.
    return item


def _marked(message: Json, mark: Json) -> Json:
    """The message, with a mark that the prompt up to its end should be cached."""
    content = message["content"]
    if not content:
        return message
    *rest, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [*rest, last | mark]}


PROTOCOL = OpenAIChat()
