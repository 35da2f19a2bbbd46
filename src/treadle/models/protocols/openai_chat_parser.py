"""OpenAI Chat Completions, and the many servers that imitate it: replies."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, json

from treadle.errors import ContextOverflow, ModelError
from treadle.models.arguments import is_whole
from treadle.models.builder import Block, ReplyBuilder
from treadle.models.failures import failure
from treadle.models.protocols.base import Json, Parser, present
from treadle.types.reply import FinishReason
from treadle.types.usage import Usage

_FINISH: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "refusal",
    "sensitive": "refusal",
    "refusal": "refusal",
}
_FAILED = ("error", "network_error", "insufficient_system_resource", "abort")
_DETAIL_TEXTS = ("text", "summary")
_OPEN, _CLOSE = "<think>", "</think>"


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class Call(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Json | None = None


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


class Choice(Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Json | None = None
    error: Any = None
    base_resp: Json | None = None
    citations: list[Any] | None = None
    x_groq: Json | None = None


class Head(Chunk, gc=False):
    """Every chunk repeats these, so they are decoded only until they are known."""

    id: Any = None
    model: str | None = None
    system_fingerprint: Any = None
    service_tier: Any = None
    provider: Any = None


_decode_chunk = json.Decoder(Chunk).decode
_decode_head = json.Decoder(Head).decode


class ChatParser(Parser):
    def __init__(self, reply: ReplyBuilder) -> None:
        super().__init__(reply)
        self.decode_event = self.decode_whole = _decode_head
        self._text: Callable[[str], object] = self._opening_text
        self._held = ""
        self._by_index: dict[int | None, Block] = {}
        self._by_id: dict[tuple[int | None, str], Block] = {}
        self._latest: Block | None = None
        self._thought: Block | None = None
        self._details: list[Json] = []
        self._echo: Json = {}

    def whole(self, body: Head) -> None:
        for choice in body.choices or ():
            if choice.message:
                self.ended = True
                for place, call in enumerate(choice.message.tool_calls or ()):
                    call.index = place
        self.event(body)

    def event(self, event: Chunk) -> None:
        if event.error or type(event) is Head or event.base_resp or event.citations or event.x_groq:
            self._envelope(event)
        if event.usage:
            self._usage(event.usage)
        for choice in event.choices or ():
            if choice.index:
                continue
            if delta := choice.delta or choice.message:
                if (
                    delta.reasoning_content
                    or delta.reasoning
                    or delta.reasoning_text
                    or delta.reasoning_details
                ):
                    self._reasoning(delta)
                if content := delta.content:
                    if type(content) is str:
                        self._text(content)
                    else:
                        self._content_parts(content)
                if delta.tool_calls:
                    for call in delta.tool_calls:
                        block, function = self._by_index.get(call.index), call.function
                        if (
                            block
                            and function
                            and type(piece := function.arguments) is str
                            and piece
                            and not (call.id or function.name or call.extra_content)
                        ):  # Nearly every fragment just goes on with its call.
                            self.reply.arguments(block, piece)
                        else:
                            self._call(call)
                if (
                    delta.refusal
                    or delta.annotations
                    or delta.extra_content
                    or delta.encrypted_content
                    or delta.reasoning_opaque
                ):
                    self._extras(delta)
            if choice.finish_reason or choice.error:
                self._finish_reason(choice)

    def finish(self) -> None:
        reply = self.reply
        if self._held:
            (reply.reasoning if self._text == self._inline_reasoning else reply.text)(self._held)
        for detail in self._details:
            detail.update({key: "".join(detail[key]) for key in _DETAIL_TEXTS if key in detail})
        if self._details:
            self._echo["reasoning_details"] = self._details
        if self._echo:
            block = self._thought or reply.reasoning("")
            block.state = (block.state or {}) | self._echo
        if reply.raw_finish_reason == "model_context_window_exceeded" and not reply.blocks:
            raise ContextOverflow("The request fills the model's context window.", status=200)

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
            self.decode_event = _decode_chunk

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
        )
        if "cost" in usage:
            self.reply.metadata["cost"] = usage["cost"]

    def _finish_reason(self, choice: Choice) -> None:
        reason = choice.finish_reason or ""
        if choice.error:
            raise failure({"error": choice.error})
        if reason in _FAILED:
            raise ModelError(f"The provider gave up: {reason}.", status=200, retryable=True)
        if self.reply.finish_reason in (None, "stop"):  # A later "stop" must not hide a cut.
            self.reply.raw_finish_reason = reason
            self.reply.finish_reason = _FINISH.get(reason, "stop")

    def _call(self, call: Call) -> None:
        function = call.function or Function()
        piece = function.arguments
        if type(piece) is not str:
            piece = json.encode(piece).decode() if piece else ""
        block = self._by_index.get(call.index)
        if block is None or call.id or function.name:
            block = self._block_for(call, function.name or "", piece)
        if piece:
            self.reply.arguments(block, piece)
        if call.extra_content:
            block.state = {"extra_content": call.extra_content}

    def _block_for(self, call: Call, name: str, piece: str) -> Block:
        """Servers omit the index or repeat 0, and omit, repeat or change ids and names."""
        name, id = self.reply.tool_names.get(name, name), str(call.id or "")
        block = self._by_id.get((call.index, id)) or self._by_index.get(call.index)
        if block is None and not name:
            block = self._latest if self._latest and id in ("", self._latest.id) else None
        if block and block.name:
            opens = piece.lstrip().startswith("{")
            is_full = (opens or not piece) and _has_whole_arguments(block)
            if name and name != block.name:
                block = None
            elif opens and is_full:
                name, block = block.name, None
            elif name and id and block.id and id != block.id:
                block = None if opens or not piece else block
            elif name and not id and not piece and call.index is None:
                block = None if is_full or not block.pieces else block
            elif name and not piece and is_full:
                # A repeat, or the head of another call. The next fragment will show which.
                self._by_index.pop(call.index, None)
                return block
        if block is None:
            self._release_held()
            block = self._latest = self.reply.start("call", name, id)
        block.name, block.id = block.name or name, block.id or id
        self._by_index[call.index] = block
        if id:
            self._by_id[call.index, id] = block
        return block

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

    def _think(self, piece: str, field: str) -> None:
        block = self.reply.reasoning(piece)
        if block.state is None:
            block.state = {"field": field}
            self._thought = self._thought or block

    def _add_detail(self, detail: Json) -> None:
        """Pieces of one detail share a type and an index. The signature may come last, alone."""
        last = self._details[-1] if self._details else {}
        same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if (
            not last
            or not same
            or "data" in detail
            or (last.get("signature") and detail.get("text"))
        ):
            self._details.append(last := {})
        for key, value in detail.items():
            if key in _DETAIL_TEXTS:
                last.setdefault(key, []).append(value or "")
            elif value or key not in last:
                last[key] = value

    def _extras(self, delta: Delta) -> None:
        self.reply.refusal += delta.refusal or ""
        for annotation in delta.annotations or ():
            cited = annotation.get("url_citation") or {}
            self.reply.source(cited.get("url"), cited.get("title"))
        self._echo |= present(
            extra_content=delta.extra_content,
            encrypted_content=delta.encrypted_content,
            reasoning_opaque=delta.reasoning_opaque,
        )

    def _content_parts(self, parts: Any) -> None:
        """Mistral's content is a list of typed chunks."""
        for part in parts:
            if part.get("type") == "thinking":
                thinking = part.get("thinking") or ""
                if isinstance(thinking, list):
                    thinking = "".join([each.get("text") or "" for each in thinking])
                self._think(thinking, "content")
            elif part.get("text"):
                self._text(part["text"])

    # A reply that opens with <think> holds its reasoning inline. `_text` steps through these
    # three states, and ends as the builder's own method, so that plain text pays nothing.

    def _opening_text(self, piece: str) -> None:
        self._held += piece
        start = self._held.lstrip()
        if start.startswith(_OPEN):
            self._held, self._text = "", self._inline_reasoning
            self._text(start.removeprefix(_OPEN))
        elif not _OPEN.startswith(start) or len(self._held) > 100:
            self._release_held()

    def _release_held(self) -> None:
        if self._held and self._text == self._opening_text:
            held, self._held, self._text = self._held, "", self.reply.text
            self._text(held)

    def _inline_reasoning(self, piece: str) -> None:
        thought, closed, rest = (self._held + piece).partition(_CLOSE)
        self._held = ""
        if not closed and (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
            thought, self._held = thought[:at], thought[at:]
        if thought:
            self._think(thought, _OPEN)
        if closed:
            self._text = self._text_after_reasoning
            self._text(rest)

    def _text_after_reasoning(self, piece: str) -> None:
        if piece := piece.lstrip():
            self._text = self.reply.text
            self._text(piece)


def _has_whole_arguments(block: Block) -> bool:
    pieces = block.pieces
    return bool(pieces) and pieces[-1].rstrip().endswith("}") and is_whole("".join(pieces).strip())
