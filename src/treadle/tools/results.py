"""Whatever a tool returns, as content that can be stored and sent."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import getattr_static
from typing import Any

import msgspec

from treadle.tools.plain import Unconvertible, Walk, if_plain, jsonable, levels
from treadle.tools.redaction import redacted, without_fields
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


class Structured(list[Content]):
    """Content for a model, and the same as plain JSON for a script."""

    def __init__(self, content: Sequence[Content], data: Any) -> None:
        super().__init__(content)
        self.data = data


def to_content(value: Any, redact: Sequence[str] = ()) -> tuple[Content, ...]:
    """Text stays text, data becomes JSON, and the fields in `redact` are hidden.

    A value that cannot be converted raises a `ToolError` that says why.
    """
    if type(value) is str and not redact:
        return (Text(storable(value)),) if value and not value.isspace() else _NOTHING
    try:
        return tuple(_blocks(value, redact)) or _NOTHING
    except Exception as error:
        why = error if isinstance(error, Unconvertible) else f"it raised {type(error).__name__}"
        raise Unconvertible(f"The result cannot be converted: {why}.") from error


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
    elif media := _as_media(value):
        yield media
    elif isinstance(value, list | tuple) and not {Text, Image, File}.isdisjoint(map(type, value)):
        walk = _ResultWalk()  # One for all, so that the limit on size holds for all.
        for item in value:
            yield from [media] if (media := _as_media(item)) else walk.blocks(item, redact)
    elif type(value) in (dict, list) and not redact and (encoded := if_plain(levels(value))):
        yield Text(encoded.decode())
    else:
        yield from _ResultWalk().blocks(value, redact)


class _ResultWalk(Walk):
    """Takes media out of the data, and leaves a numbered mark in the place of each."""

    def __init__(self) -> None:
        super().__init__()
        self._media: dict[str, Content] = {}

    def blocks(self, value: Any, redact: Sequence[str]) -> Iterator[Content]:
        plain = without_fields(self.visit(value), redact) if redact else self.visit(value)
        text = plain if type(plain) is str else msgspec.json.encode(plain).decode()
        if value is not None and text.strip():
            yield Text(storable(text))
        # One that was in a redacted field has lost its mark.
        marks = re.findall(r"\[attachment \d+\]", text) if self._media else ()
        yield from (self._media[mark] for mark in dict.fromkeys(marks) if mark in self._media)

    def simpler(self, value: Any) -> Any:
        if type(value) in (dict, list):
            return value
        if isinstance(value, ToolReturn | Text):
            return value.value if isinstance(value, ToolReturn) else value.text
        if media := _as_media(value):
            self._media[mark := f"[attachment {len(self._media) + 1}]"] = media
            return mark
        simpler = super().simpler(value)
        if hasattr(type(value), "__mapper__") and hasattr(value, "model_dump"):
            return redacted(simpler)  # A SQLModel table is a row like those below.
        return simpler

    def described(self, value: Any) -> Any:
        # An ORM declares each column as a descriptor, and keeps its value on the instance.
        kind = type(value)
        names = [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
        if not names and hasattr(kind, "__mapper__"):  # A commit has expired SQLAlchemy's row.
            names = kind.__mapper__.column_attrs.keys()
        if columns := [name for name in names if _is_column(getattr_static(kind, name, None))]:
            # Nobody chose these fields, and a user's row has a password.
            return redacted(self.visit({name: getattr(value, name) for name in columns}))
        if (text := super().described(value)) == f"<{kind.__name__}>":
            raise Unconvertible(f"{kind.__name__} has no fields and no text. Return its data")
        return text


def _is_column(attribute: Any) -> bool:
    is_computed = callable(attribute) or isinstance(attribute, property | cached_property)
    return hasattr(type(attribute), "__get__") and not is_computed


def _as_media(value: Any) -> Content | None:
    if isinstance(value, Image | File):
        return _sendable(value)
    if hasattr(type(value), "_repr_png_"):  # What Jupyter shows, such as one of Pillow's images
        value = value._repr_png_()
    return media_in(value) if isinstance(value, bytes | bytearray) else None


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
    if not (media.data or media.url or media.id):
        return Text(f"[an empty {type(media).__name__.lower()}]")
    labels = {name: getattr(media, name) for name in ("media_type", "url", "name", "id")}
    texts: Any = {name: storable(str(label)) for name, label in labels.items() if label is not None}
    kind = Image if isinstance(media, Image) else File
    return truly_typed(kind(bytes(memoryview(media.data)), **texts))


def storable(text: str) -> str:
    """Without half characters or NUL, which PostgreSQL refuses and llama.cpp takes for an end."""
    return encodable(text).replace("\0", "\u2400")
