"""Images and files: how they arrive, and how a client names one to fetch it."""

import base64
from collections.abc import Sequence
from hashlib import sha256
from typing import Annotated, Any

from msgspec import Meta, Struct, convert

from treadle.errors import ConfigError
from treadle.runtime import Session
from treadle.types import CallFinished, Event, File, Image, InputQueued, Part, Replied
from treadle.web.snapshot import Attachment

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""The image types that providers read, and that hold no script."""
_MAX_CHARACTERS = 1_000_000
_MAX_FILES = 20


class Upload(Struct, forbid_unknown_fields=True):
    data: Annotated[bytes, Meta(min_length=1)]
    media_type: Annotated[str, Meta(pattern=r"\A[\w.+-]{1,100}/[\w.+-]{1,100}\Z")]
    name: Annotated[str, Meta(max_length=255)] = ""

    def content(self) -> Image | File:
        media_type = self.media_type.lower()
        kind = Image if media_type in IMAGE_TYPES else File
        return kind(self.data, media_type, name=self.name or None)


def inline_file(data: str, media_type: str, name: str | None = None) -> Image | File:
    """A file that a client sent as base64."""
    try:
        fields = {"data": base64.b64decode(data, validate=True), "media_type": media_type}
        return convert(fields | {"name": name or ""}, Upload).content()
    except ValueError as error:
        raise ConfigError(f"Send each file inline, as base64: {error}.") from None


def as_prompt(prompt: list[Any]) -> Any:
    """Check a message's size. One text goes as a string, which a workflow reads as its input."""
    texts = [part for part in prompt if isinstance(part, str)]
    if sum(map(len, texts)) > _MAX_CHARACTERS or len(prompt) - len(texts) > _MAX_FILES:
        raise ConfigError(
            f"A message holds at most {_MAX_CHARACTERS:,} characters and {_MAX_FILES} files. "
            "Send it in parts."
        )
    return texts[0] if len(texts) == len(prompt) == 1 else prompt


def attachments_of(event: Event) -> tuple[Attachment, ...]:
    return tuple(
        Attachment(id, media.name or "", media.media_type, media.size)
        for id, media in _media(event).items()
    )


async def find_attachment(session: Session[Any], id: str) -> Image | File | None:
    seq = id.partition("-")[0]
    if not (seq.isdecimal() and len(seq) < 10):
        return None
    event = await session.store.event(session.id, int(seq))
    await session.state()  # Checks whose it is, in case someone else has begun it anew meanwhile.
    return _media(event).get(id) if event else None


def _media(event: Event) -> dict[str, Image | File]:
    parts: Sequence[Part] = ()
    if isinstance(event, InputQueued) and event.message:
        parts = event.message.parts
    elif isinstance(event, CallFinished):
        parts = event.content
    elif isinstance(event, Replied):
        parts = event.reply.parts
    # The digest keeps a client from guessing the id of a file that the app hides.
    return {
        f"{event.seq}-{sha256(f'{event.id} {place}'.encode()).hexdigest()[:16]}": part
        for place, part in enumerate(parts)
        if isinstance(part, Image | File) and part.size
    }
