"""Messages as people write them, turned into the one form that history holds."""

import base64
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, get_args

from msgspec.structs import replace

from treadle.errors import ConfigError, unknown_name
from treadle.prompts.components import flatten
from treadle.tools.plain import jsonable
from treadle.tools.results import truly_typed
from treadle.types.data import encodable
from treadle.types.messages import (
    Content,
    File,
    Image,
    Message,
    Part,
    Role,
    Text,
    ToolCall,
    ToolResult,
)

_ROLES = get_args(Role)


UserInput = str | Content | Message | Mapping[str, Any] | Iterable["UserInput | None"]
"""What a user says: text, a content block, several of those, or a whole `Message`."""


def user_message(prompt: object) -> Message:
    """What a run is given: a string, a content block, a list of those, or a user `Message`."""
    if type(prompt) is str and prompt and not prompt.isspace():
        return Message("user", encodable(prompt))
    if isinstance(prompt, Message):
        if prompt.role != "user":
            raise ConfigError(f"A run takes a user's message, not one of role {prompt.role!r}.")
        prompt = prompt.content
    message = normalised(Message("user", prompt))  # type: ignore[arg-type]
    if not message.content:
        raise ConfigError("The message is empty. Give some text, an Image or a File.")
    return message


def normalised(message: Message) -> Message:
    """The message with its content as a string or a tuple of parts; blank content as `""`."""
    if message.role not in _ROLES:
        raise ConfigError(unknown_name("role", str(message.role), _ROLES))
    items = flatten((message.content,))
    parts = tuple(_part(item, message.role) for item in _paragraphs(items))
    if all(type(part) is Text and not part.text.strip() for part in parts):
        return replace(message, content="")
    if len(parts) == 1 and type(parts[0]) is Text and parts[0].state is None:
        return replace(message, content=parts[0].text)
    return replace(message, content=parts)


def _paragraphs(items: Iterable[Any]) -> Iterable[Any]:
    """Join neighbouring strings, which would otherwise run together."""
    for is_text, group in groupby(items, lambda item: isinstance(item, str)):
        run = list(group)
        yield from ("\n\n".join(run),) if is_text else run


def _part(item: object, role: str) -> Part:
    if isinstance(item, Mapping) and "type" in item:
        item = _block(jsonable(item))
    if isinstance(item, str):
        item = Text(item)
    allowed: Any = {"system": Text, "user": Text | Image | File, "tool": ToolResult}.get(role, Part)
    if not isinstance(item, allowed):
        wanted = {"system": "text", "tool": "ToolResults"}.get(role, "strings, Images and Files")
        raise ConfigError(f"A {role} message holds {wanted}, not {type(item).__name__}.")
    part: Part = item
    if type(part) is Text:
        return replace(part, text=encodable(part.text))
    if isinstance(part, Image | File):
        if not (isinstance(part.data, bytes) and (part.data or part.url or part.id)):
            raise ConfigError(f"{type(part).__name__} takes the bytes of a file, url= or id=.")
        return truly_typed(part)
    return part


def from_dict(fields: Mapping[str, Any], call_names: Mapping[str, str]) -> Message:
    """Read a chat message or a Responses item of OpenAI's. `call_names` maps call ids to tools."""
    match fields:
        case {"type": "reasoning"}:  # Only the model that wrote it could use it.
            return Message("assistant", "")
        case {"type": "function_call", "call_id": id}:
            return Message("assistant", (_call({"id": id, "function": fields}),))
        case {"type": "function_call_output", "call_id": id, "output": output}:
            fields = {"role": "tool", "tool_call_id": id, "content": output}
    try:
        role = fields["role"]
        content: Any = fields.get("content") or fields.get("refusal")
        if role == "tool":
            call_id = fields["tool_call_id"]
            blocks = tuple(_part(item, "user") for item in flatten((content,)))
            content = ToolResult(call_id, call_names[call_id], blocks)  # type: ignore[arg-type]
        elif calls := fields.get("tool_calls"):
            content = [content, *map(_call, jsonable(calls))]
        elif "content" not in fields:
            raise KeyError("content")
    except (KeyError, TypeError) as error:
        raise ConfigError(
            f"A message with the keys {list(fields)} lacks {error}. Give 'role' and 'content', "
            "and for a tool's result the 'tool_call_id' of an earlier call."
        ) from None
    return Message("system" if role == "developer" else role, content)


def _call(fields: Any) -> ToolCall:
    from treadle.models.arguments import read_arguments

    match fields:
        case {"id": str(id), "function": {"name": str(name)} as function}:
            written = function.get("arguments") or {}
            if isinstance(written, dict):
                return ToolCall(id, name, written)
            if isinstance(written, str):
                arguments = read_arguments(written)
                return ToolCall(id, name, arguments, written if arguments is None else "")
    raise ConfigError("Each of tool_calls needs an id, and a function with a name and arguments.")


def _block(fields: Mapping[str, Any]) -> Part:
    match fields:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return Text(text)
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            return Image(*_data_url(url)) if url.startswith("data:") else Image(url=url)
        case {"file": {"file_data": str(url)} as file} | ({"file_data": str(url)} as file):
            return File(*_data_url(url), name=str(file.get("filename") or "") or None)
    raise ConfigError(
        f"Cannot read a content block of type {fields['type']!r}. Use Text, Image or File."
    )


def _data_url(url: str) -> tuple[bytes, str]:
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    try:
        return base64.b64decode("".join(data.split()), validate=True), media_type
    except ValueError as error:
        raise ConfigError(f"A data: URL in the prompt is not base64: {error}.") from None
