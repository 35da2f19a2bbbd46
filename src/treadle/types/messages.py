"""Provider-neutral history: messages and their parts.

A part's `state` is what its provider wants echoed back, such as a signature. Only the
`origin` of the message that holds the part can read it.
"""

from hashlib import sha256
from typing import Any, Literal

from msgspec.structs import asdict

from treadle.types.data import Data


class Text(Data, frozen=True, tag="text"):
    """A block of text."""

    text: str
    state: dict[str, Any] | None = None


class _Media(Data, frozen=True):
    data: bytes = b""
    media_type: str = ""
    url: str | None = None
    """Where the provider can fetch it, in place of `data`."""
    name: str | None = None
    id: str | None = None
    """That of a file which you have uploaded to the provider, in place of `data`."""
    state: dict[str, Any] | None = None
    stored: tuple[str, int] | None = None
    """Its `fingerprint`, in place of `data` that a state has not loaded from its store."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.label})"

    def __eq__(self, other: object) -> bool:
        """It is the same attachment whether or not its bytes have been loaded."""
        if not (isinstance(other, _Media) and type(other) is type(self)):
            return NotImplemented
        apart = {"data": b"", "stored": None}
        if self.size != other.size or asdict(self) | apart != asdict(other) | apart:
            return False
        lacking = self.stored or other.stored
        return self.fingerprint == other.fingerprint if lacking else self.data == other.data

    __ne__ = object.__ne__

    def __hash__(self) -> int:
        return hash((self.size, self.url, self.id))

    @property
    def size(self) -> int:
        """How many bytes it has, loaded or not."""
        return self.stored[1] if self.stored else len(self.data)

    @property
    def fingerprint(self) -> tuple[str, int]:
        """The SHA-256 of its bytes, and their number."""
        stored, data = self.stored, self.data
        return stored if stored and not data else (sha256(data).hexdigest(), len(data))

    @property
    def label(self) -> str:
        """A few words that stand for it where it cannot be shown."""
        facts = (self.name, self.media_type, self.url or self.id or f"{self.size} bytes")
        return ", ".join(filter(None, facts))


class Image(_Media, frozen=True, tag="image"):
    """`Image(data, "image/png")` or `Image(url=...)`."""

    media_type: str = "image/png"


class File(_Media, frozen=True, tag="file"):
    """`File(data, "application/pdf", name="a.pdf")`, `File(url=...)` or `File(id=...)`.

    Audio is a file too: `File(data, "audio/wav")`.
    """

    media_type: str = "application/pdf"


Content = Text | Image | File


class Reasoning(Data, frozen=True, tag="reasoning"):
    """A block of a model's thinking."""

    text: str
    state: dict[str, Any] | None = None


class ToolCall(Data, frozen=True, tag="call"):
    """A call that a model asks for."""

    id: str
    """The provider's id, which may recur. A session gives each call a `CallId` of its own."""
    name: str
    arguments: dict[str, Any] | None
    """`None` if they are unreadable or cut off."""
    raw_arguments: str = ""
    """What the model wrote, kept where `arguments` is `None`."""
    cut_off: bool = False
    """The reply ended inside this call, so it must never be repaired or run."""
    state: dict[str, Any] | None = None


class ToolResult(Data, frozen=True, tag="result"):
    """The answer to a `ToolCall`, in history."""

    call_id: str
    """The `ToolCall.id` that it answers. Results with equal ids pair with calls in order."""
    name: str
    content: tuple[Content, ...]
    is_error: bool = False

    @property
    def text(self) -> str:
        """The text of its blocks, joined."""
        return text_of(self.content)


class Opaque(Data, frozen=True, tag="opaque"):
    """A block that only its provider understands, such as a server-side search."""

    state: dict[str, Any]


class HostedCall(Data, frozen=True, tag="hosted"):
    """A call that the provider made itself. It is for people: a model gets the provider's own."""

    id: str
    name: str
    arguments: dict[str, Any]
    result: str | None = None
    """The start of what it gave, as text or JSON. `None` until it has finished."""
    is_error: bool = False


HOSTED = "hosted"
"""The key in a `ToolCall`'s state of a provider's request to make that call itself."""

Part = Text | Image | File | Reasoning | ToolCall | ToolResult | Opaque | HostedCall
Role = Literal["system", "user", "assistant", "tool"]


class Message(Data, frozen=True):
    """A `tool` message holds the results of all the calls of the message before it."""

    role: Role
    content: str | tuple[Part, ...]
    origin: str = ""
    """Who wrote an assistant message, as `Reply.origin` has it."""

    @property
    def parts(self) -> tuple[Part, ...]:
        """Its content as blocks, also where that is a string."""
        return (Text(self.content),) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        """The text of its blocks, joined."""
        return text_of(self.parts)


def media_in(message: Message) -> list[Image | File]:
    found: list[Image | File] = []
    for part in () if type(message.content) is str else message.parts:
        for each in part.content if type(part) is ToolResult else (part,):
            if isinstance(each, _Media):
                found.append(each)
    return found


def text_of(parts: tuple[Part, ...]) -> str:
    """The text of these blocks, joined."""
    if len(parts) == 1:
        return only.text if type(only := parts[0]) is Text else ""
    return "".join([part.text for part in parts if type(part) is Text])
