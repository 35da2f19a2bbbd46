"""OpenAI Responses. Nothing is stored on the server: each request carries the whole history."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec import Raw, Struct, json

from treadle.models.arguments import read_arguments, to_json
from treadle.models.builder import Block, Kind, ReplyBuilder
from treadle.models.failures import failure
from treadle.models.protocols.base import (
    NO_OUTPUT,
    Json,
    Parser,
    WireProtocol,
    arguments_text,
    billed,
    data_url,
    joined_text,
    openai_format,
    present,
    refused,
    search_fields,
)
from treadle.models.protocols.think_tags import OPEN, ThinkTags
from treadle.models.providers.target import Target
from treadle.models.providers.thinking import RESPONSES
from treadle.models.request import Request
from treadle.types.live import HostedProgress
from treadle.types.messages import (
    HOSTED,
    File,
    HostedCall,
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from treadle.types.reply import Usage
from treadle.types.settings import ToolSpec

_KINDS: dict[Any, Kind] = {"message": "text", "reasoning": "reasoning", "function_call": "call"}
_REASONING_DELTAS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
# The fields of a hosted call's item that are its arguments, and those that may hold its result.
_GIVEN = ("code", "queries", "revised_prompt")
_GOT = ("error", "output", "outputs", "results")
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.done")


class Response(Struct, gc=False):
    """Only what is needed: a response also repeats the request's tools and instructions."""

    id: str | None = None
    model: str | None = None
    status: str | None = None
    service_tier: str | None = None
    output: list[Json] | None = None
    usage: Json | None = None
    tool_usage: Json | None = None
    tools: Raw = Raw(b"null")
    """Read only to learn which model drew an image."""
    incomplete_details: Json | None = None
    error: Any = None


class Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    arguments: Any = None
    output_index: int | None = None
    item_id: str | None = None
    item: Json | None = None
    annotation: Json | None = None
    response: Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


class ResponsesParser(Parser):
    decode_event = json.Decoder(Event).decode
    decode_whole = json.Decoder(Response).decode

    def __init__(self, reply: ReplyBuilder) -> None:
        super().__init__(reply)
        # Blocks by index and by id: some servers give no index, and some change ids as they go.
        self._blocks: dict[Any, Block] = {}
        self._done: set[Any] = set()
        self._latest_done: Event | None = None
        self._searches = self._file_searches = 0
        self._text = ThinkTags(reply.text, reply.reasoning)

    def event(self, event: Event) -> None:
        kind = event.type
        if kind == "response.output_text.delta":
            self._text.feed(event.delta or "")
        elif kind == "response.function_call_arguments.delta":
            if event.delta:
                self.reply.arguments(self._call_of(event), event.delta)
        elif kind == "response.function_call_arguments.done":
            if text := arguments_text(event.arguments):
                self.reply.whole_arguments(self._call_of(event), text)
        elif kind in _REASONING_DELTAS:
            self.reply.reasoning(event.delta)
        elif kind == "response.output_item.added" and event.item:
            if event.item.get("type") in _KINDS:
                self._added(event.output_index, event.item)
            elif self.reply.emit and (name := _hosted_name(event.item)):
                self.reply.tell(HostedProgress(HostedCall(str(event.item.get("id")), name, {})))
        elif kind == "response.output_item.done" and event.item:
            if event != self._latest_done:  # Sent twice, a call would run twice.
                self._item(event.output_index, event.item)
            self._latest_done = event
        elif kind == "response.output_text.annotation.added" and event.annotation:
            self._cite(event.annotation)
        elif kind in _ENDS:
            self.whole(event.response or Response(status=kind.removeprefix("response.")))
            self.ended = True
        elif kind == "error" or event.error:
            raise failure({"error": event.error or {"code": event.code, "message": event.message}})
        elif kind == "response.in_progress" or not kind.startswith("response."):
            self.pings += 1

    def whole(self, body: Response) -> None:
        reply = self.reply
        if body.error or body.status in ("failed", "cancelled"):
            raise failure({"error": body.error or f"The response has status {body.status}."})
        if body.output is None and not body.status:
            return
        streamed = set(self._done)
        for index, item in enumerate(body.output or ()):
            if streamed.isdisjoint(_keys(index, item)):
                self._item(index, item)
            elif item.get("type") == "function_call":
                self._repeated_call(index, item)
        reason = (body.incomplete_details or {}).get("reason")
        reply.raw_finish_reason = reason or body.status
        if reason == "content_filter":
            reply.finish_reason = "refusal"
        elif body.status not in ("queued", "in_progress"):
            reply.finish_reason = "length" if reason or body.status == "incomplete" else "stop"
        reply.model_id = body.model or ""
        reply.metadata |= present(id=body.id, service_tier=body.service_tier)
        usage = body.usage or {}
        given, details = usage.get("input_tokens") or 0, usage.get("input_tokens_details") or {}
        reply.usage = Usage(
            given,
            max(usage.get("output_tokens") or 0, (usage.get("total_tokens") or 0) - given),
            details.get("cached_tokens") or 0,
            details.get("cache_write_tokens") or 0,
            self._searches,
        )
        reply.billed = billed(usage)
        reply.hosted_usage = list(self._fees(body))

    def _fees(self, body: Response) -> Iterator[tuple[str, Usage]]:
        if self._file_searches:
            yield body.model or "", Usage(file_search_requests=self._file_searches)
        drawn = (body.tool_usage or {}).get("image_gen") or {}
        if made := drawn.get("output_tokens"):
            tools = {tool.get("type"): tool for tool in json.decode(body.tools) or ()}
            seen = (drawn.get("input_tokens_details") or {}).get("image_tokens") or 0
            images = {"input_image_tokens": seen, "output_image_tokens": made}
            model = tools.get("image_generation", {}).get("model") or "image_generation"
            yield model, Usage(drawn.get("input_tokens") or 0, made, **images)

    def finish(self) -> None:
        self._text.close()

    def _start(self, index: int | None, item: Json) -> Block:
        kind, name, id = _KINDS[item["type"]], item.get("name") or "", item.get("call_id") or ""
        block = self.reply.call(name, id) if kind == "call" else self.reply.start(kind)
        self._blocks |= dict.fromkeys(_keys(index, item), block)
        return block

    def _added(self, index: int | None, item: Json) -> None:
        early = self._call_at(*_keys(index, item)) if item["type"] == "function_call" else None
        block = early if early and not early.name else self._start(index, item)
        if block.kind == "call":
            self._name(block, index, item)
            block.opening = arguments_text(item.get("arguments"))

    def _name(self, call: Block, index: int | None, item: Json) -> None:
        call.id = item.get("call_id") or call.id
        call.name = self.reply.real_name(item.get("name") or call.name)
        self._blocks |= dict.fromkeys(_keys(index, item), call)

    def _call_at(self, *keys: Any) -> Block | None:
        for key in keys:
            if (block := self._blocks.get(key)) and block.kind == "call":
                return block
        return None

    def _call_of(self, event: Event) -> Block:
        """The call that arguments belong to. It has no name until its item has come."""
        if call := self._call_at(event.item_id, event.output_index):
            return call
        if event.output_index is None and not event.item_id:
            calls = [call for call in self.reply.calls if call.open]
            if len(calls) == 1 or (calls and not calls[-1].name):
                return calls[-1]
        return self._start(event.output_index, {"type": "function_call", "id": event.item_id})

    def _repeated_call(self, index: int, item: Json) -> None:
        """The closing response lists each call again, and may alone have its arguments."""
        call, text = self._call_at(*_keys(index, item)), arguments_text(item.get("arguments"))
        if call and call.name == self.reply.real_name(item.get("name") or call.name):
            self.reply.whole_arguments(call, text)
        elif any(each.is_bare() for each in self.reply.calls):  # It could be any of those.
            self.reply.whole_arguments(self.reply.start("call"), text)

    def _block_of(self, index: int | None, item: Json) -> Block:
        kind = _KINDS[item["type"]]
        known = [self._blocks.get(key) for key in _keys(index, item)]
        if kind != "call":  # The item's deltas may have come with no `added` event.
            known += [block for block in self.reply.blocks[-4:] if isinstance(block, Block)]
        waiting = (b for b in known if b and b.kind == kind and b.state is None)
        return next(waiting, None) or self._start(index, item)

    def _item(self, index: int | None, item: Json) -> None:
        reply = self.reply
        self._done.update(_keys(index, item))
        if item.get("type") == "mcp_approval_request":  # The pipeline takes it as any other call.
            call = reply.start("call", f"{item.get('server_label')}.{item.get('name')}")
            asked = {key: item.get(key) for key in ("type", "id", "server_label", "name")}
            call.state = {HOSTED: asked}
            reply.whole_arguments(call, arguments_text(item.get("arguments")))
            return reply.end(call)
        if item.get("type") not in _KINDS:
            self._hosted(item)
            self._file_searches += item.get("type") == "file_search_call"
            action = item.get("action") or {}
            if item.get("type") == "web_search_call":
                self._searches += action.get("type", "search") == "search"
                for source in action.get("sources") or ():
                    reply.source(source.get("url"), source.get("title"))
            return
        self._text.flush()
        block = self._block_of(index, item)
        block.state = present(
            id=item.get("id"), phase=item.get("phase"), namespace=item.get("namespace")
        )
        contents = [*(item.get("summary") or ()), *(item.get("content") or ())]
        text = "".join([content.get("text") or "" for content in contents])
        if block.kind == "call":
            self._name(block, index, item)
            reply.whole_arguments(block, arguments_text(item.get("arguments")))
            block.cut_off = item.get("status") == "incomplete"
        if block.kind == "text" and text.lstrip().startswith(OPEN):
            self._part_thoughts(block, text)
        elif text and not block.pieces:
            reply.write(block, text)
        elif text:
            block.pieces = [text]
        if block.kind == "reasoning":
            block.state = present(**item | {"status": None})
        for content in contents:
            reply.refusal += content.get("refusal") or ""
            for annotation in content.get("annotations") or ():
                self._cite(annotation)
        reply.end(block)

    def _hosted(self, item: Json) -> None:
        """Images leave the item for parts of their own, so that the log holds each once."""
        reply, images = self.reply, []
        if item.get("type") == "image_generation_call" and (data := item.pop("result", None)):
            images.append((data, f"image/{item.get('output_format') or 'png'}"))
        for output in [*(item.get("outputs") or ())]:
            if inline := re.match(r"data:(image/[\w.+-]+);base64,", output.get("url") or ""):
                images.append((output["url"][inline.end() :], inline[1]))
                item["outputs"].remove(output)
        reply.opaque(item)
        if name := _hosted_name(item):
            given = item.get("arguments") or item.get("action")
            given = read_arguments(given) if type(given) is str else given
            given = given or {key: item[key] for key in _GIVEN if item.get(key)}
            reply.hosted(item.get("id"), name, given)
            failed = bool(item.get("error")) or item.get("status") == "failed"
            reply.hosted_result(None, next(filter(None, map(item.get, _GOT)), ""), failed)
        for image in images:
            reply.image(*image)

    def _part_thoughts(self, block: Block, text: str) -> None:
        """A message with inline reasoning goes into blocks of its own, which hold no ids."""
        reply = self.reply
        if not (self._text.found or block.pieces):  # The message was not streamed.
            self._text = ThinkTags(reply.text, reply.reasoning)
            self._text.feed(text)
            self._text.flush()
        for each in reply.blocks[block.index :]:
            if isinstance(each, Block) and each.kind != "call":
                each.state = {}
        self._text = ThinkTags(reply.text, reply.reasoning)

    def _cite(self, annotation: Json) -> None:
        if annotation.get("type") == "url_citation":
            self.reply.source(annotation.get("url"), annotation.get("title"))
        elif id := annotation.get("file_id"):
            self.reply.source(f"file:{id}", annotation.get("filename"))


def _hosted_name(item: Json) -> str:
    kind = str(item.get("type"))
    return str(item.get("name") or kind.removesuffix("_call")) if kind.endswith("_call") else ""


def _keys(index: int | None, item: Json) -> list[Any]:
    """What may identify an item, with the surest first: some servers give every item index 0."""
    keys = (item.get("id"), item.get("call_id"), index)
    return [key for key in keys if key not in (None, "")]


class OpenAIResponses(WireProtocol):
    parser = ResponsesParser
    hosts_as = "openai-responses"
    forces_hosted = True
    thinking = RESPONSES
    strict_fields: ClassVar[Json] = {"strict": True}

    def path(self, model: str, stream: bool) -> str:
        return "/responses"

    def tool(self, spec: ToolSpec) -> Json:
        described = {"type": "function", "name": spec.name, "description": spec.description}
        # Left unsaid, strict mode would make every optional parameter required.
        return described | {"parameters": spec.parameters, "strict": False}

    def message(self, message: Message, target: Target) -> list[Json]:
        if message.role == "assistant":
            return _assistant(message.parts)
        items: list[Json] = [
            {
                "type": "function_call_output",
                "call_id": part.call_id,
                "output": _input(part.content) or NO_OUTPUT,
            }
            for part in message.parts
            if type(part) is ToolResult
        ]
        if content := _input(message.parts[len(items) :]):
            items.append({"role": "user", "content": content})
        return items

    def body(
        self, request: Request, target: Target, items: list[Raw], tools: list[Raw], stream: bool
    ) -> Json:
        settings = request.settings
        include = ["reasoning.encrypted_content"] if target.quirks.encrypted_reasoning else []
        if settings.web_search and target.quirks.search_sources:
            include.append("web_search_call.action.sources")
        search = {"type": "web_search"} | search_fields(settings)
        leads = request.system and target.quirks.developer_message
        return present(
            model=target.model,
            instructions=None if leads else request.system or None,
            input=[{"role": "developer", "content": request.system}, *items] if leads else items,
            tools=[*tools, search] if settings.web_search else tools or None,
            tool_choice=request.forced_tool and {"type": "function", "name": request.forced_tool},
            temperature=settings.temperature,
            top_p=settings.top_p,
            max_output_tokens=settings.max_tokens,
            store=False,
            include=include or None,
            stream=stream or None,
        )

    def output_fields(self, schema: Json) -> Json | None:
        described = openai_format(schema)
        return described and {"text": {"format": {"type": "json_schema", **described}}}

    def is_bound(self, part: Part) -> bool:
        return isinstance(part, Reasoning | Opaque)


def _input(parts: tuple[Part, ...]) -> str | list[Json]:
    if all(type(part) is Text for part in parts):
        return joined_text(parts)
    content: list[Json] = []
    for part in parts:
        if type(part) is Text:
            content.append({"type": "input_text", "text": part.text})
        elif type(part) is Image:
            source = {"file_id": part.id} if part.id else {"image_url": data_url(part)}
            content.append({"type": "input_image", **source, "detail": "auto"})
        elif type(part) is File and part.media_type.startswith("audio/"):
            raise refused(part, "Responses takes no audio, which Chat does")
        elif type(part) is File and part.id:
            content.append({"type": "input_file", "file_id": part.id})
        elif type(part) is File:
            inline = {"filename": part.name or "file.pdf", "file_data": data_url(part)}
            content.append(
                {"type": "input_file", **({"file_url": part.url} if part.url else inline)}
            )
    return content


def _assistant(parts: tuple[Part, ...]) -> list[Json]:
    """A reasoning item and the item after it are checked as a pair, by their ids.

    So an item has its id only after reasoning, and reasoning never comes last.
    """
    items: list[Json] = []
    reasoned = False
    for part in parts:
        state = getattr(part, "state", None) or {}
        # A generated image's item would be looked for on the server, and a request for approval
        # goes back as a plain call. Neither can then be the pair of the reasoning before it.
        if HOSTED in state or state.get("type") == "image_generation_call":
            _drop_last_reasoning(items)
            reasoned = False
            if type(part) is Opaque:
                continue
        if type(part) is Reasoning and part.state:
            # With only an id and a summary, it would be looked for on the server.
            if part.state.get("encrypted_content") or part.state.get("content"):
                items.append({"summary": [], **part.state})
                reasoned = True
        elif type(part) is Opaque:
            items.append(part.state)
        elif isinstance(part, Text | ToolCall):
            id = state.get("id") if reasoned else None
            if isinstance(part, ToolCall):
                call = {"type": "function_call", "call_id": part.id, "name": part.name}
                call |= present(namespace=state.get("namespace"))  # From a tool search.
                items.append(present(**call, arguments=to_json(part.arguments).decode(), id=id))
            elif part.text:
                text = [{"type": "output_text", "text": part.text, "annotations": []}]
                whole = {"content": text, "id": id, "status": "completed"}
                message = {"type": "message", "role": "assistant", "content": part.text}
                items.append(present(**message | (whole if id else {}), phase=state.get("phase")))
    _drop_last_reasoning(items)
    return items


def _drop_last_reasoning(items: list[Json]) -> None:
    while items and items[-1].get("type") == "reasoning":
        items.pop()


PROTOCOL = OpenAIResponses()
