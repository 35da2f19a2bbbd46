"""A conversation that was held elsewhere, as history."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle.errors import ConfigError
from treadle.prompts.render import render
from treadle.types import Message


def past_messages(items: Iterable[Any]) -> tuple[Message, ...]:
    """Read `Message`s, OpenAI's chat messages and its Responses items, as dicts or SDK objects."""
    listed = [items] if isinstance(items, str | Mapping) else items
    messages: list[Message] = []
    for message in render([_in_chat_form(item) for item in listed]).messages:
        if messages and message.role == messages[-1].role == "assistant":
            # Responses has an item for each call, and their results follow them all.
            message = Message("assistant", messages.pop().parts + message.parts)
        messages.append(message)
    return tuple(messages)


def _in_chat_form(item: Any) -> Any:
    match item.model_dump(exclude_none=True) if hasattr(item, "model_dump") else item:
        case Message() as message:
            return message
        case {"type": "reasoning"}:
            return None  # Only the model that wrote it could use it.
        case {"type": "function_call", "call_id": id} as call:
            return {"role": "assistant", "tool_calls": [{"id": id, "function": call}]}
        case {"type": "function_call_output", "call_id": id, "output": output}:
            return {"role": "tool", "tool_call_id": id, "content": _content(output)}
        case {"role": _} as fields:
            return {**fields, "content": _content(fields.get("content") or fields.get("refusal"))}
    raise ConfigError(f"seed takes a list of Messages, or of OpenAI's, and not {item!r:.80}.")


def _content(content: Any) -> Any:
    match content:
        case list():
            return [_content(block) for block in content]
        case {"type": "input_text" | "output_text", "text": text} | {"refusal": text}:
            return text
        case {"type": "input_image"}:
            return {**content, "type": "image_url"}
        case {"type": "input_file"}:
            return {"type": "file", "file": content}
    return content
