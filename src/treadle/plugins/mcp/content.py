"""A server's result, as content that a model takes."""

import json
from base64 import b64decode
from functools import partial
from typing import Any

import mcp_types as types

from treadle.errors import OutcomeUnknown, ToolError
from treadle.plugins.mcp.config import Server
from treadle.plugins.mcp.remote import RemoteError
from treadle.tools import Structured
from treadle.types import Content, File, Image, Text

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def content_of(result: types.CallToolResult, server: Server) -> list[Content]:
    blocks = [_block(block) for block in result.content]
    if result.structured_content is not None and not _says_it_twice(result):
        blocks.append(Text(json.dumps(result.structured_content, ensure_ascii=False)))
    if not result.is_error:
        data, scrub = result.structured_content, partial(server.scrub, keys_only=True)
        if server.keys:
            blocks = [Text(scrub(it.text)) if isinstance(it, Text) else it for it in blocks]
            data = json.loads(scrub(json.dumps(data)))
        return (blocks or [Text("")]) if data is None else Structured(blocks, data)
    text = server.scrub("\n".join(block.text for block in blocks if isinstance(block, Text)))
    text = text or "The tool failed, and gave no reason."
    match (result.meta or {}).get("treadle/outcome"):  # Treadle's own server says what happened.
        case None:
            raise RemoteError(text)
        case "unknown":
            raise OutcomeUnknown(f"{server!r} cannot tell what came of it: {text}")
    raise ToolError(text)


def _block(block: types.ContentBlock) -> Content:
    match block:
        case types.TextContent():
            return Text(block.text)
        case types.ImageContent() | types.AudioContent():
            return _media(block.data, block.mime_type, None)
        case types.ResourceLink():
            about = f": {block.description}" if block.description else ""
            return Text(f"[{block.name}]({block.uri}){about}")
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return Text(f"[{resource.uri}]\n{resource.text}")
    return _media(resource.blob, resource.mime_type or "application/octet-stream", resource.uri)


def _media(encoded: str, media_type: str, name: str | None) -> Content:
    """What no provider takes is only named, since it would spoil every later request."""
    kind = media_type.partition(";")[0].strip().lower().replace("/jpg", "/jpeg")
    try:
        file = File(b64decode(encoded + "=="), kind, name=name)
    except ValueError:
        return Text(f"[Unreadable {kind} data]")
    if kind in _IMAGES:
        return Image(file.data, kind)
    if kind.startswith("text/") or kind.endswith(("json", "xml", "yaml")):
        return Text(f"[{file.label}]\n{file.data.decode('utf-8-sig', 'replace')}")
    return file if kind == "application/pdf" else Text(f"[Not shown: {file.label}]")


def _says_it_twice(result: types.CallToolResult) -> bool:
    """Most servers repeat the structured result as content, whole or without its one key."""
    data = result.structured_content
    forms = [data, *(data.values() if isinstance(data, dict) and len(data) == 1 else ())]
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if any(form in texts or (texts and form == texts) for form in forms):
        return True
    parsed = list(map(_parsed, texts))
    blocks = [block.model_dump(by_alias=True, exclude_unset=True) for block in result.content]
    return bool(blocks) and any(form in (*parsed, parsed, blocks) for form in forms)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
