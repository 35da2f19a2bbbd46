"""What a protocol is: how a request is written, and how its reply is read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from msgspec import Raw, json
from msgspec.structs import replace

from treadle.errors import ContextOverflow, MediaRefused
from treadle.models.builder import ReplyBuilder
from treadle.models.http.framing import Framing
from treadle.models.providers.target import Target
from treadle.models.providers.thinking import ThinkingFields
from treadle.models.request import Request
from treadle.models.schemas import object_root, strict
from treadle.types.data import encodable
from treadle.types.messages import File, Image, Message, Part, Text, ToolResult
from treadle.types.settings import Settings, ToolSpec

Json = dict[str, Any]
NO_OUTPUT = "(no output)"
UNSIGNED = "skip_thought_signature_validator"
"""What Gemini takes in place of a signature, on a call that another model made."""


class Parser(ABC):
    """Reads one response into a `ReplyBuilder`. It raises `ModelError` if that reports one."""

    decode_event: Callable[[bytes], Any]
    decode_whole: Callable[[bytes], Any]

    def __init__(self, reply: ReplyBuilder) -> None:
        self.reply = reply
        self.ended = False
        """The protocol's end marker has come."""
        self.pings = 0
        """Counts the events that only keep the connection alive."""

    @property
    def complete(self) -> bool:
        """Whether the reply came to its end, and did not break off."""
        return self.ended or self.reply.finish_reason is not None

    @abstractmethod
    def event(self, event: Any) -> None:
        """Take one decoded event of a stream."""

    @abstractmethod
    def whole(self, body: Any) -> None:
        """Take a decoded body that was not streamed."""

    def finish(self) -> None:
        """Hand over whatever was held back."""
        reply = self.reply
        if reply.raw_finish_reason == "model_context_window_exceeded" and not reply.blocks:
            raise ContextOverflow("The request fills the model's context window.", status=200)


class WireProtocol(ABC):
    """A wire format. It holds no state, and what it is given to write is already valid."""

    parser: Callable[[ReplyBuilder], Parser]
    thinking = ThinkingFields()
    alternating_roles = False
    hosts_as = ""
    """The protocol whose hosted tools it has."""
    forces_hosted = False
    """A request can force a tool of a hosted MCP server."""
    takes_own_images = False
    """An image that the model made can go back in the model's own message."""
    strict_fields: ClassVar[Json] = {}
    """Added to a tool whose arguments the provider should hold to their schema."""
    eager_fields: ClassVar[Json] = {}
    """Added to a tool so that a long argument streams, and is not taken for a stall."""

    @abstractmethod
    def path(self, model: str, stream: bool) -> str:
        """What follows the base URL."""

    def headers(self) -> dict[str, str]:
        """The headers that every request has."""
        return {}

    def hosted_headers(self, headers: dict[str, str], settings: Settings) -> dict[str, str]:
        """`headers`, with those that the hosted tools need."""
        return headers

    def framing(self, content_type: str) -> Framing | None:
        """What cuts a response of this type into events. `None` means JSON or server-sent ones."""
        return None

    def key_headers(self, key: str) -> dict[str, str]:
        """The headers that carry an API key."""
        return {"Authorization": f"Bearer {key}"}

    @abstractmethod
    def tool(self, spec: ToolSpec) -> Json:
        """A tool's definition, as this protocol writes it."""

    @abstractmethod
    def message(self, message: Message, target: Target) -> list[Json]:
        """The items for one message. A `tool` message may have user content after its results."""

    @abstractmethod
    def body(
        self, request: Request, target: Target, items: list[Raw], tools: list[Raw], stream: bool
    ) -> Json:
        """The body around the encoded messages and tools. Thinking and raw options come later."""

    def placed(self, item: Json, place: int) -> Json:
        """The item, with whatever depends on its place in the history."""
        return item

    def output_fields(self, schema: Json) -> Json | None:
        """The fields that hold a reply to `schema`, if there are any that can."""
        return None

    def grammar_fields(self, schema: Json) -> Json | None:
        """`output_fields` for a server that compiles any schema to a grammar."""
        return self.output_fields(schema)

    def is_bound(self, part: Part) -> bool:
        """Whether the part's state holds only while all that came before it is unchanged."""
        return False

    def resume(self, request: Request, target: Target) -> Request:
        """The request that goes on with a paused reply at the end of history, if there is one."""
        return request

    def abandoned(self, parts: list[Part]) -> list[Part]:
        """A reply that the user spoke after, less what it left for the provider to finish."""
        return parts

    def finish_body(self, body: Json) -> Json:
        """Reconcile fields that depend on each other."""
        return body


def present(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def search_fields(settings: Settings) -> Json:
    return settings.web_search if isinstance(settings.web_search, dict) else {}


def arguments_text(arguments: object) -> str:
    """Some servers give an object where the protocol has its JSON text."""
    if type(arguments) is str:
        return arguments
    return json.encode(arguments).decode() if arguments not in (None, {}) else ""


def billed(usage: Json) -> float | None:
    """The USD that xAI or OpenRouter charged, as the usage in either of OpenAI's protocols says."""
    if (ticks := usage.get("cost_in_usd_ticks")) is not None:
        return float(ticks / 1e10)
    if not isinstance(charged := usage.get("cost"), int | float):
        return None
    if usage.get("is_byok"):  # On the user's own key, `cost` is OpenRouter's fee alone.
        charged += (usage.get("cost_details") or {}).get("upstream_inference_cost") or 0
    return float(charged)


def cache_mark(settings: Settings) -> Json:
    """The user's own, if there is one: a long-lived mark is refused after a short-lived one."""
    mark = (settings.options or {}).get("cache_control") or {}
    return {"cache_control": {"type": "ephemeral", **mark}}


def refused(media: Image | File, why: str) -> MediaRefused:
    return MediaRefused(f"{why}, so it cannot be sent this: {media.label}.")


def data_url(media: Image | File) -> str | Raw:
    """msgspec writes bytes as base64, in one pass, where text would be copied and scanned."""
    if media.url:
        return media.url
    url = bytearray(json.encode(encodable(f"data:{media.media_type};base64")))
    quote = len(url) - 1
    json.Encoder().encode_into(media.data, url, quote)
    url[quote] = ord(",")  # In place of the quote that opened the base64.
    return Raw(url)


def media_shown_after(message: Message) -> tuple[list[ToolResult], list[Part]]:
    """Where results hold only text: the results, and the user content that follows them."""
    results: list[ToolResult] = []
    shown: list[Part] = []
    for part in message.parts:
        if type(part) is not ToolResult:
            shown.append(part)
            continue
        if len(part.content) == 1 and type(only := part.content[0]) is Text and only.text:
            results.append(part)
            continue
        text = joined_text(part.content)
        if media := [each for each in part.content if type(each) is not Text]:
            text = f"{text}\n(The attachments are in the next message.)".lstrip()
            shown += [Text(f"Attachments of the result of call {part.call_id}:"), *media]
        results.append(
            ToolResult(part.call_id, part.name, (Text(text or NO_OUTPUT),), part.is_error)
        )
    return results, shown


def with_options(request: Request, fields: Json) -> Request:
    return replace(request, settings=Settings(options=fields) | request.settings)


def joined_text(parts: Iterable[Part]) -> str:
    return "\n\n".join([part.text for part in parts if type(part) is Text])


def openai_format(schema: Json) -> Json | None:
    """The description of an output schema that both of OpenAI's protocols use."""
    if (root := object_root(schema)) is None:
        return None
    closed = strict(root)
    return {"name": "output", "schema": closed or root, "strict": closed is not None}
