"""Gemini's generateContent."""

import re
from typing import Any
from urllib.parse import quote, urljoin

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from treadle.errors import ModelError
from treadle.models.builder import Block, ReplyBuilder
from treadle.models.failures import failure
from treadle.models.protocols.base import (
    NO_OUTPUT,
    UNSIGNED,
    Json,
    Parser,
    WireProtocol,
    arguments_text,
    media_shown_after,
    present,
    search_fields,
    with_options,
)
from treadle.models.providers.target import Target
from treadle.models.providers.thinking import GEMINI, merged
from treadle.models.request import Request
from treadle.models.schemas import object_root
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
from treadle.types.settings import ToolSpec

_PATH_STEP = re.compile(r"""\[(\d+)\]|\[["'](.*?)["']\]|\.([^.\[]+)""")
_FILES = "https://generativelanguage.googleapis.com/v1beta/"
_NO_DETAILS = Raw(b"null")
_TOKEN = "continuationToken"
_FINISH: dict[str, FinishReason] = {"STOP": "stop", "MAX_TOKENS": "length", "CONTINUATION": "pause"}
_SLIPS = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "OTHER")
_FAILURES = (*_SLIPS, "TOO_MANY_TOOL_CALLS", "MISSING_THOUGHT_SIGNATURE")


class Content(Struct, gc=False):
    parts: list[Json] | None = None


class Candidate(Struct, gc=False, rename="camel"):
    index: int | None = None
    content: Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: Json | None = None
    continuation_token: str | None = None


class Counts(Struct, gc=False, rename="camel"):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None
    cached_content_token_count: int | None = None
    prompt_tokens_details: Raw = _NO_DETAILS  # Each chunk has these, so only the last are read.
    cache_tokens_details: Raw = _NO_DETAILS
    candidates_tokens_details: Raw = _NO_DETAILS
    service_tier: str | None = None


class Chunk(Struct, gc=False, rename="camel"):
    candidates: list[Candidate] | None = None
    usage_metadata: Counts | None = None
    prompt_feedback: Json | None = None
    model_version: str | None = None
    response_id: str | None = None
    error: Any = None


class GeminiParser(Parser):
    decode_event = json.Decoder(Chunk).decode
    decode_whole = json.Decoder(Chunk | list[Chunk]).decode

    def __init__(self, reply: ReplyBuilder) -> None:
        super().__init__(reply)
        self._counts = Counts()
        self._queries: set[str] = set()
        self._token: str | None = None
        self._call: Block | None = None
        self._arguments: Json = {}
        self._has_gap = False
        """Some of the current call's arguments may be missing from `_arguments`."""

    def whole(self, body: Chunk | list[Chunk]) -> None:
        for chunk in body if isinstance(body, list) else (body,):
            self.event(chunk)
        self.ended = bool(self.reply.blocks) and not isinstance(body, list)

    def event(self, event: Chunk) -> None:
        reply = self.reply
        if event.error:
            raise failure({"error": event.error})
        if event.usage_metadata and event.usage_metadata.prompt_token_count is not None:
            self._counts = event.usage_metadata
        if not reply.model_id:
            reply.model_id = event.model_version or ""
            reply.metadata |= present(id=event.response_id)
        if event.prompt_feedback and _is_set(reason := event.prompt_feedback.get("blockReason")):
            reply.raw_finish_reason, reply.finish_reason = reason, "refusal"
            reply.metadata["prompt_feedback"] = event.prompt_feedback
        for candidate in event.candidates or ():
            if candidate.index:
                continue
            for part in (candidate.content and candidate.content.parts) or ():
                if len(part) == 1 and (text := part.get("text")):
                    reply.text(text)
                else:
                    self._part(part)
            if grounding := candidate.grounding_metadata:
                self._queries.update(grounding.get("webSearchQueries") or ())
                for chunk in grounding.get("groundingChunks") or ():
                    web = chunk.get("web") or {}
                    reply.source(web.get("uri"), web.get("title"))
                    if file := chunk.get("retrievedContext"):
                        name = file.get("title") or file.get("fileSearchStore")
                        reply.source(file.get("uri") or f"file:{name}", name)
            self._token = candidate.continuation_token or self._token
            if candidate.finish_reason:
                self._outcome(candidate.finish_reason, candidate.finish_message)

    def finish(self) -> None:
        counts, reply = self._counts, self.reply
        searches = len(self._queries - {""})
        if reply.model_id.startswith("gemini-2"):  # It is billed by the prompt, not by the query.
            searches = min(searches, 1)
        reply.metadata |= present(service_tier=counts.service_tier)
        reply.usage = Usage(
            (counts.prompt_token_count or 0) + (counts.tool_use_prompt_token_count or 0),
            (counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0),
            counts.cached_content_token_count or 0,
            web_search_requests=searches,
            input_audio_tokens=_tokens("AUDIO", counts.prompt_tokens_details)
            - _tokens("AUDIO", counts.cache_tokens_details),
            output_image_tokens=_tokens("IMAGE", counts.candidates_tokens_details),
        )
        if reply.finish_reason == "pause":
            if self._token:
                reply.opaque({_TOKEN: self._token})
            else:
                reply.finish_reason = "length"

    def _part(self, part: Json) -> None:
        reply, signature = self.reply, part.get("thoughtSignature")
        state = {"thoughtSignature": signature} if signature else None
        if (call := part.get("functionCall")) is not None:
            self._function_call(call, state)
        elif (media := part.get("inlineData", {})).get("mimeType", "").startswith("image/"):
            if not part.get("thought"):  # A draft is not part of the answer.
                reply.image(media.get("data"), media["mimeType"], state)
        elif part.keys() - {"text", "thought", "thoughtSignature"} and "text" not in part:
            reply.opaque(part)
            self._hosted(part)
        elif part.get("text") or state:
            write = reply.reasoning if part.get("thought") else reply.text
            block = write("")
            if state and block.state:  # Each signature needs a part of its own.
                block = reply.start(block.kind)
            block.state = state or block.state
            write(part.get("text") or "")

    def _hosted(self, part: Json) -> None:
        if code := part.get("executableCode"):
            self.reply.hosted(code.get("id"), "executableCode", {"code": code.get("code")})
        elif call := part.get("toolCall"):
            self.reply.hosted(call.get("id"), call.get("toolType", ""), call.get("args"))
        elif end := part.get("codeExecutionResult") or part.get("toolResponse"):
            failed = end.get("outcome", "OUTCOME_OK") != "OUTCOME_OK"
            self.reply.hosted_result(end.get("id"), end.get("output", end.get("response")), failed)

    def _function_call(self, call: Json, state: Json | None) -> None:
        """A call comes whole, unless Vertex AI was asked to stream its arguments."""
        reply, block = self.reply, self._call
        name, id = call.get("name") or "", call.get("id") or ""
        goes_on = block and block.cut_off and reply.real_name(name) == block.name
        has_new_id = block and id and id != block.id
        if block is None or has_new_id or (name and not (goes_on and id)):
            if not any(call.values()):
                return
            # With no id, a name that is repeated in mid-call may or may not begin another call.
            self._arguments, self._has_gap = {}, bool(goes_on and not id)
            block = self._call = reply.call(name, id)
        block.state = state or block.state
        given, partials = call.get("args"), call.get("partialArgs") or ()
        reply.whole_arguments(block, arguments_text(given))
        if type(given) is dict:
            self._arguments |= given
        for partial in partials:
            path = partial.get("jsonPath", "")
            self._has_gap |= path == "$" or _PATH_STEP.sub("", path) != "$"
            _put(self._arguments, partial)
        block.cut_off = self._has_gap or any(
            each.get("willContinue") for each in (call, *partials[-1:])
        )
        if not block.cut_off:
            reply.whole_arguments(block, json.encode(self._arguments).decode())
            reply.end(block)

    def _outcome(self, reason: str, message: str | None) -> None:
        if reason in _FAILURES:
            problem = f"The model failed: {reason}. {message or ''}".strip()
            raise ModelError(problem, status=200, retryable=reason in _SLIPS)
        if _is_set(reason):
            # All the other reasons name a filter.
            self.reply.finish_reason = _FINISH.get(reason, "refusal")
            self.reply.raw_finish_reason = reason
            self.reply.metadata |= present(finish_message=message)


def _tokens(modality: str, details: Raw) -> int:
    listed = json.decode(details) or ()
    return sum(it.get("tokenCount") or 0 for it in listed if it.get("modality") == modality)


def _is_set(reason: str | None) -> bool:
    return bool(reason and not reason.endswith("_UNSPECIFIED"))


def _put(arguments: Json, partial: Json) -> None:
    """Set the value at a path such as `$.stops[0].city`. A string may come in several pieces."""
    steps = _PATH_STEP.findall(partial.get("jsonPath", ""))
    keys = [int(place) if place else quoted or name for place, quoted, name in steps]
    node: Any = arguments
    for key, following in zip(keys, [*keys[1:], None], strict=False):
        if type(node) is list and key >= len(node):
            key = len(node)
            node.append(None)
        held = node[key] if type(node) is list else node.get(key)
        if following is not None:
            node[key] = node = held or ([] if type(following) is int else {})
        elif "stringValue" in partial:
            node[key] = (held or "") + partial["stringValue"]
        else:
            node[key] = partial.get("numberValue", partial.get("boolValue", held))


class Gemini(WireProtocol):
    parser = GeminiParser
    hosts_as = "gemini"
    takes_own_images = True
    alternating_roles = True
    thinking = GEMINI

    def path(self, model: str, stream: bool) -> str:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"/models/{quote(model.removeprefix('models/'), safe='@')}:{method}"

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def tool(self, spec: ToolSpec) -> Json:
        described = {"name": spec.name, "description": spec.description}
        return described | {"parametersJsonSchema": spec.parameters}

    def message(self, message: Message, target: Target) -> list[Json]:
        if message.role == "assistant":
            parts = [encoded for part in message.parts if (encoded := _part(part))]
            if first_call := next((part for part in parts if "functionCall" in part), None):
                first_call.setdefault("thoughtSignature", UNSIGNED)
            return [{"role": "model", "parts": parts or [{"text": NO_OUTPUT}]}]
        results, shown = media_shown_after(message)
        turns = (list(map(_response, results)), list(map(_part, shown)))
        return [{"role": "user", "parts": parts} for parts in turns if parts]

    def body(
        self, request: Request, target: Target, items: list[Raw], tools: list[Raw], stream: bool
    ) -> Json:
        settings = request.settings
        offered: list[Json] = [{"functionDeclarations": tools}] if tools else []
        tool_config: Json = {}
        if settings.web_search:
            offered.append({"googleSearch": search_fields(settings)})
        if (settings.web_search or settings.hosted_tools) and tools and target.quirks.search_steps:
            tool_config["includeServerSideToolInvocations"] = True
        if name := request.forced_tool:
            tool_config["functionCallingConfig"] = {"mode": "ANY", "allowedFunctionNames": [name]}
        config = present(
            temperature=settings.temperature,
            topP=settings.top_p,
            maxOutputTokens=settings.max_tokens,
            stopSequences=settings.stop or None,
            seed=settings.seed,
        )
        return present(
            systemInstruction={"parts": [{"text": request.system}]} if request.system else None,
            contents=items,
            tools=offered or None,
            toolConfig=tool_config or None,
            generationConfig=config or None,
        )

    def output_fields(self, schema: Json) -> Json | None:
        described = object_root(schema) or schema
        config = {"responseMimeType": "application/json", "responseJsonSchema": described}
        return {"generationConfig": config}

    def finish_body(self, body: Json) -> Json:
        """A forced call is no answer, and Gemini refuses to hold it to an answer's type."""
        calling = body.get("toolConfig", {}).get("functionCallingConfig", {})
        if calling.get("mode") != "ANY" or "generationConfig" not in body:
            return body
        untyped = dict.fromkeys(("responseMimeType", "responseJsonSchema"))
        return merged(body, {"generationConfig": untyped})

    def resume(self, request: Request, target: Target) -> Request:
        """The request before the pause is sent again, with the latest token."""
        messages, end = request.messages, len(request.messages)
        while end and _continuation(messages[end - 1]):
            end -= 1
        if end == len(messages) or not messages[-1].origin.startswith(target.origin):
            return request
        return with_options(replace(request, messages=messages[:end]), _continuation(messages[-1]))


def _continuation(message: Message) -> Json:
    states = (part.state for part in message.parts if type(part) is Opaque)
    return next((state for state in states if _TOKEN in state), {})


def _response(result: ToolResult) -> Json:
    response = {"error" if result.is_error else "output": result.text}
    return {"functionResponse": {"id": result.call_id, "name": result.name, "response": response}}


def _part(part: Part) -> Json:
    match part:
        case Text(text, state):
            return {"text": text, **(state or {})}
        case Reasoning(text, state):
            return {"text": text, "thought": True, **(state or {})}
        case ToolCall(id, name, arguments, state=state):
            return {"functionCall": {"id": id, "name": name, "args": arguments}, **(state or {})}
        case Opaque(state):
            return {} if _TOKEN in state else state
        case ToolResult():
            return _response(part)
        case HostedCall():
            return {}
    if uri := part.url or (part.id and urljoin(_FILES, part.id)):
        return {"fileData": {"mimeType": part.media_type, "fileUri": uri}}
    return {"inlineData": {"mimeType": part.media_type, "data": part.data}, **(part.state or {})}


PROTOCOL = Gemini()
