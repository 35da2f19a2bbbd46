"""OpenAI Chat Completions, and the many servers that imitate it: replies."""

from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from treadle.errors import ModelError
from treadle.models.builder import Block, ReplyBuilder
from treadle.models.failures import failure
from treadle.models.protocols.base import Json, Parser, billed, present
from treadle.models.protocols.openai_chat_calls import Call, Calls
from treadle.models.protocols.think_tags import CLOSE, OPEN, ThinkTags, unopened_thought
from treadle.types.messages import Reasoning, Text
from treadle.types.reply import FinishReason, Usage

_FINISH: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "max_output_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "refusal",
    "safety": "refusal",
    "recitation": "refusal",
    "sensitive": "refusal",
    "refusal": "refusal",
}
_FAILED = (
    "error",
    "network_error",
    "insufficient_system_resource",
    "abort",
    "function_call_filter",
)
_DETAIL_TEXTS = ("text", "summary")


class Delta(Struct, gc=False):
    content: str | list[Json] | None = None
    tool_calls: list[Call] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    reasoning_details: list[Json] | None = None
    refusal: str | None = None
    annotations: list[Json] | None = None
    extra_content: Json | None = None
    encrypted_content: str | None = None
    reasoning_opaque: str | None = None
    executed_tools: list[Json] | None = None


class Choice(Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    usage: Json | None = None
    error: Any = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Json | None = None
    error: Any = None
    base_resp: Json | None = None
    citations: list[Any] | None = None
    x_groq: Json | None = None
    message: Any = None
    code: Any = None


class Head(Chunk, gc=False):
    """Every chunk repeats these, so they are decoded only until they are known."""

    id: Any = None
    model: str | None = None
    system_fingerprint: Any = None
    service_tier: Any = None
    provider: Any = None
    web_search: Any = None


_decode_chunk = json.Decoder(Chunk).decode
_decode_head = json.Decoder(Head).decode


class ChatParser(Parser):
    def __init__(self, reply: ReplyBuilder) -> None:
        super().__init__(reply)
        self.decode_event = self.decode_whole = _decode_head
        self._text = ThinkTags(reply.text, self._think)
        self._calls = Calls(reply)
        self._streams_messages = False
        self._repeated_calls: list[Call] = []
        self._searches: set[object] = set()
        self._thought: Block | None = None
        self._details: list[Json] = []
        self._echo: Json = {}

    def whole(self, body: Head) -> None:
        calls: list[Call] = []
        for choice in body.choices or ():
            if choice.message:
                self.ended = True
                calls += choice.message.tool_calls or ()
                choice.delta, choice.message = choice.message, None  # Perplexity's delta is empty.
        for place, call in enumerate(calls):
            call.index = place
        self.event(body)
        if self.ended:
            self.reply.finish_reason = self.reply.finish_reason or "stop"

    def event(self, event: Chunk) -> None:
        if event.error or type(event) is Head or event.base_resp or event.citations or event.x_groq:
            self._envelope(event)
        if event.usage:
            self._usage(event.usage)
        for choice in event.choices or self._no_choices(event):
            if choice.index:
                continue
            if delta := choice.delta or self._message(choice):
                if (
                    delta.reasoning_content
                    or delta.reasoning
                    or delta.reasoning_text
                    or delta.reasoning_details
                ):
                    self._reasoning(delta)
                if content := delta.content:
                    if type(content) is str:
                        self._text.feed(content)
                    else:
                        self._content_parts(content)
                if delta.tool_calls:
                    for call in delta.tool_calls:
                        block, function = self._calls.by_index.get(call.index), call.function
                        if (
                            block
                            and function
                            and type(piece := function.arguments) is str
                            and piece
                            and not (call.id or function.name or call.extra_content)
                        ):  # Nearly every fragment just goes on with its call.
                            self.reply.arguments(block, piece)
                        else:
                            self._text.flush()
                            self._calls.add(call)
                if (
                    delta.refusal
                    or delta.annotations
                    or delta.extra_content
                    or delta.encrypted_content
                    or delta.reasoning_opaque
                ):
                    self._extras(delta)
            if choice.message and choice.message is not delta:
                self._repeated_calls = choice.message.tool_calls or self._repeated_calls
            if choice.finish_reason or choice.error:
                self._finish_reason(choice)

    def finish(self) -> None:
        reply = self.reply
        self._text.close()
        first = reply.blocks[0] if reply.blocks else None
        if type(first) is Block and first.kind == "text" and not self._thought:
            first.pieces = [text := "".join(first.pieces)]
            if CLOSE in text and (parted := unopened_thought(text)):
                reply.end(first)
                reply.blocks[:1] = Reasoning(parted[0], {"field": OPEN}), Text(parted[1])
        self._calls.finish()
        if self._repeated_calls:
            self._calls.restate(self._repeated_calls)
        if self._searches:
            reply.usage = replace(reply.usage, web_search_requests=len(self._searches))
        for detail in self._details:
            detail.update({key: "".join(detail[key]) for key in _DETAIL_TEXTS if key in detail})
        if self._details:
            self._echo["reasoning_details"] = self._details
        if self._echo:
            block = self._thought or reply.reasoning("")
            block.state = (block.state or {}) | self._echo
        super().finish()

    def _no_choices(self, event: Chunk) -> tuple[()]:
        if event.message and event.code not in (None, 0, 200):  # An error, with no wrapper.
            raise failure({"message": event.message, "code": event.code})
        self.pings += not event.usage
        return ()

    def _message(self, choice: Choice) -> Delta | None:
        """Some servers call their deltas messages. Others end by repeating the whole reply."""
        if choice.message and not self.reply.blocks:
            self._streams_messages = True
        return choice.message if self._streams_messages else None

    def _envelope(self, event: Chunk) -> None:
        reply = self.reply
        if event.error:
            raise failure({"error": event.error})
        if event.base_resp and event.base_resp.get("status_code"):  # MiniMax
            raise failure(event.base_resp)
        if event.x_groq and event.x_groq.get("usage"):
            self._usage(event.x_groq["usage"])
        for citation in event.citations or ():
            reply.source(citation.get("url") if isinstance(citation, dict) else str(citation))
        if type(event) is Head and event.model:
            reply.model_id = event.model
            reply.metadata |= present(
                id=event.id,
                system_fingerprint=event.system_fingerprint,
                service_tier=event.service_tier,
                provider=event.provider,
            )
            self.decode_event = _decode_head if reply.searching else _decode_chunk
        if type(event) is Head and reply.searching:
            self._search_results(event)

    def _search_results(self, event: Head) -> None:
        for page in event.web_search or ():  # GLM
            self._searches.add("glm")
            self.reply.source(page.get("link"), page.get("title"))
        for choice in event.choices or ():
            for step in (choice.delta and choice.delta.executed_tools) or ():  # Groq
                if "search" in str(step.get("type")):
                    self._searches.add(step.get("index"))
                for page in (step.get("search_results") or {}).get("results") or ():
                    self.reply.source(page.get("url"), page.get("title"))

    def _usage(self, usage: Json) -> None:
        prompt = usage.get("prompt_tokens") or 0
        details = usage.get("prompt_tokens_details") or {}
        tools = usage.get("server_tool_use_details") or usage.get("server_tool_use") or {}
        self.reply.usage = Usage(
            prompt,
            # Some count reasoning in the total but not in the completion.
            max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - prompt),
            details.get("cached_tokens")
            or usage.get("prompt_cache_hit_tokens")
            or usage.get("cache_read_input_tokens")
            or usage.get("cached_tokens")
            or 0,
            details.get("cache_write_tokens")
            or details.get("cache_creation_input_tokens")
            or usage.get("cache_creation_input_tokens")
            or 0,
            tools.get("web_search_requests") or 0,
            input_audio_tokens=details.get("audio_tokens") or 0,
        )
        self.reply.billed = billed(usage)

    def _finish_reason(self, choice: Choice) -> None:
        if choice.error:
            raise failure({"error": choice.error})
        reason = choice.finish_reason or ""
        kind = reason.partition(":")[0].lower()  # Gemini's is like "content_filter: SAFETY".
        if kind in _FAILED:
            raise ModelError(f"The provider gave up: {reason}.", status=200, retryable=True)
        if self.reply.finish_reason in (None, "stop"):  # A later "stop" must not hide a cut.
            self.reply.raw_finish_reason = reason
            self.reply.finish_reason = _FINISH.get(kind, "stop")
        if choice.usage and not self.reply.usage.total_tokens:  # Kimi
            self._usage(choice.usage)

    def _reasoning(self, delta: Delta) -> None:
        details = delta.reasoning_details or ()
        for detail in details:
            self._add_detail(detail)
        if piece := delta.reasoning_content:
            self._think(piece, "reasoning_content")
        elif piece := delta.reasoning:
            self._think(piece, "reasoning")
        elif piece := delta.reasoning_text:
            self._think(piece, "reasoning_text")
        elif piece := "".join([each.get("text") or each.get("summary") or "" for each in details]):
            self._think(piece, "")

    def _think(self, piece: str, field: str = OPEN) -> None:
        block = self.reply.reasoning(piece)
        if block.state is None:
            block.state = {"field": field}
            self._thought = self._thought or block

    def _add_detail(self, detail: Json) -> None:
        """Pieces of one detail share a type and an index. The signature may come last, alone."""
        last = self._details[-1] if self._details else {}
        same = last and all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if not same or "data" in detail or (last.get("signature") and detail.get("text")):
            self._details.append(last := {})
        for key, value in detail.items():
            if key in _DETAIL_TEXTS:
                last.setdefault(key, []).append(value or "")
            elif value or key not in last:
                last[key] = value

    def _extras(self, delta: Delta) -> None:
        self.reply.refusal += delta.refusal or ""
        for annotation in delta.annotations or ():
            cited = annotation.get("url_citation") or annotation
            self.reply.source(cited.get("url"), cited.get("title"))
        self._echo |= present(
            extra_content=delta.extra_content,
            encrypted_content=delta.encrypted_content,
            reasoning_opaque=delta.reasoning_opaque,
        )

    def _content_parts(self, parts: Any) -> None:
        """Content in typed chunks: `thinking` is Mistral's, and `reasoning` is Databricks'."""
        for part in parts:
            if part.get("type") in ("thinking", "reasoning"):
                thinking = part.get("thinking") or part.get("summary") or ""
                if isinstance(thinking, list):
                    thinking = "".join([each.get("text") or "" for each in thinking])
                self._think(thinking, "content" if part["type"] == "thinking" else "")
            elif part.get("text"):
                self._text.feed(part["text"])
