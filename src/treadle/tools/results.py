"""Whatever a tool returns, as content that can be stored and sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from treadle.tools.plain import if_plain, jsonable
from treadle.tools.redaction import without_fields
from treadle.types.data import encodable
from treadle.types.messages import Content, File, Image, Text
from treadle.types.reply import Source

# Several providers refuse an empty result.
_NOTHING = (Text("(no output)"),)
_MEDIA = (
    (b"\x89PNG\r\n\x1a\n", Image, "image/png"),
    (b"\xff\xd8\xff", Image, "image/jpeg"),
    ((b"GIF87a", b"GIF89a"), Image, "image/gif"),
    (b"%PDF-", File, "application/pdf"),
)


@dataclass(frozen=True, slots=True)
class ToolReturn:
    """A result, with the sources that it came from. They end up on `Result.sources`."""

    value: Any
    sources: Sequence[Source] = ()
    """A URL, or a dict with `url` and `title`, does for a `Source`."""

    def __post_init__(self) -> None:
        # The log could not read back a source with, say, a title of `None`.
        given = [self.sources] if isinstance(self.sources, str | dict | Source) else self.sources
        object.__setattr__(self, "sources", tuple(map(_source, jsonable(given or ()))))


def to_content(value: Any, redact: Sequence[str] = ()) -> tuple[Content, ...]:
    """Text stays text, data becomes JSON, and the fields in `redact` are hidden. Never raises."""
    if type(value) is str and not redact:
        return (Text(storable(value)),) if value and not value.isspace() else _NOTHING
    try:
        return tuple(_blocks(value, redact)) or _NOTHING
    except Exception as error:
        # The call has had its effect, so this must not pass for a failure.
        problem = f"{type(value).__name__} could not be read: {type(error).__name__}"
        return (Text(f"[The tool finished, but its {problem}]"),)


def clip(text: str, limit: int, note: str = "") -> str:
    """Keep `limit` characters, from the head and the tail, and say what is left out between."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    gap = f"{len(text) - limit:,} characters left out. {note}".strip()
    return f"{text[: limit - tail]}\n[{gap}]\n{text[len(text) - tail :]}"


def _blocks(value: Any, redact: Sequence[str]) -> Iterator[Content]:
    if isinstance(value, ToolReturn):
        yield from _blocks(value.value, redact)
    elif isinstance(value, Image | File):
        yield _sendable(value)
    elif isinstance(value, bytes | bytearray) and (media := media_in(value)):
        yield media
    elif isinstance(value, list | tuple) and not {Text, Image, File}.isdisjoint(map(type, value)):
        for item in value:
            yield from _blocks(item, redact)
    elif type(value) in (dict, list) and not redact and (found := if_plain(value)):
        yield Text(found[0].decode())
    elif value is not None:
        plain = jsonable(value.text if isinstance(value, Text) else value)
        if redact:
            plain = without_fields(plain, redact)
        text = plain if type(plain) is str else msgspec.json.encode(plain).decode()
        if text.strip():
            yield Text(storable(text))


def _source(plain: Any) -> Source:
    fields = plain if isinstance(plain, dict) else {"url": plain}
    names = fields.keys() & Source.__struct_fields__
    return Source(**{name: storable(str(fields[name] or "")) for name in names})


def media_in(data: bytes | bytearray) -> Image | File | None:
    """The image or the PDF that these bytes are, if they are one."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return Image(bytes(data), "image/webp")
    for magic, kind, media_type in _MEDIA:
        if data.startswith(magic):
            return kind(bytes(data), media_type)
    return None


def truly_typed(media: Image | File) -> Image | File:
    """An image gets the type that its bytes show, since a provider may refuse any other."""
    if type(media) is Image and type(found := media_in(media.data[:12])) is Image:
        return msgspec.structs.replace(media, media_type=found.media_type)
    return media


def _sendable(media: Image | File) -> Content:
    """Structs check no types when they are made, but the log does when it is read."""
    if not media.data and not media.url:
        return Text(f"[an empty {type(media).__name__.lower()}]")
    labels = {name: getattr(media, name) for name in ("media_type", "url", "name")}
    texts = {name: storable(str(label)) for name, label in labels.items() if label is not None}
    kind = Image if isinstance(media, Image) else File
    return truly_typed(kind(bytes(memoryview(media.data)), **texts))


def storable(text: str) -> str:
    """Without half characters or NUL, which PostgreSQL refuses and llama.cpp takes for an end."""
    return encodable(text).replace("\0", "\u2400")
