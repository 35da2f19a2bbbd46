"""What a server wants of the user before it finishes a call. The call is parked meanwhile."""

import json
import shlex
from contextlib import suppress
from typing import Any, Literal

import msgspec

from treadle.errors import ConfigError, ToolError
from treadle.runtime import Turn
from treadle.tools import Context, ProxyTool
from treadle.types import PluginEvent

Answers = dict[str, dict[str, Any]]
"""MCP's `ElicitResult` for each question."""
CANCEL = {"action": "cancel"}
_ASK = ProxyTool("mcp_question", "Ask the user.", {}, read_only=True, granted=True)
_YES, _NO = ("y", "yes"), ("n", "no")


class Wait(msgspec.Struct, omit_defaults=True):
    """Where a call has stopped. It is logged, so that another process can go on from there."""

    kind: Literal["refused", "returned", "held"]
    """The server refused the call until a link is visited, returned it, or holds it open."""
    questions: dict[str, dict[str, Any]]
    """Each has a `message`, and a `url` or a `schema`."""
    state: str | None = None
    """The server's own note, which goes back with the answers."""
    answers: Answers = {}
    round: int = 0
    agreed: bool = False
    """The user has accepted an earlier question, so the server may have acted on it."""

    @staticmethod
    def of(context: Context) -> "Wait | None":
        logged = context.turn and context.turn.state.plugin_data.get(f"mcp/{context.call_id}")
        return msgspec.convert(logged, Wait) if logged else None

    async def record(self, context: Context) -> None:
        event = PluginEvent(f"mcp/{context.call_id}", msgspec.to_builtins(self))
        await Turn.of(context).record(event)

    async def ask(self, server: str, context: Context) -> Answers:
        """Raises `Parked` until each question has its answer."""
        return {
            name: await _ask({"server": server, **question}, f"{self.round}/{name}", context)
            for name, question in self.questions.items()
        }


async def _ask(question: dict[str, Any], key: str, context: Context) -> dict[str, Any]:
    turn = Turn.of(context)
    while turn.lineage[-1].caller.can_wait:
        said = await turn.call(_ASK, question, key=key, within=context)
        if said.outcome != "ok":
            return {"action": "decline"} if said.outcome == "error" else CANCEL
        try:
            return _answer(said.text.strip(), question.get("schema"))
        except ToolError as error:
            question, key = question | {"problem": str(error)}, f"{key}+"
        except ConfigError:  # Nothing can fit the server's schema.
            break
    return CANCEL


def _answer(text: str, schema: dict[str, Any] | None) -> dict[str, Any]:
    """A form is filled in by JSON, by `name=value` pairs or, if it has one field, by its value."""
    fields, word = (schema or {}).get("properties", {}), text.lower()
    kinds = [field.get("type") for field in fields.values()]
    values: dict[str, Any]
    if kinds == ["boolean"] and word in _YES + _NO:
        values = dict.fromkeys(fields, word in _YES)
    elif word in _NO:
        return {"action": "decline"}
    elif word in ("", *_YES) or (not fields and word in ("ok", "done", "{}")):
        values = {}
    elif (pairs := _read_pairs(text)) is not None and (pairs.keys() <= fields.keys()):
        values = pairs
    elif len(fields) == 1:
        values = dict.fromkeys(fields, text)
    else:
        form = " ".join(f"{name}=..." for name in fields) or "yes"
        raise ToolError(f"Answer with {form}, or with no.")
    if schema is None:
        return {"action": "accept"}
    defaults = {name: it["default"] for name, it in fields.items() if "default" in it}
    content = ProxyTool("form", "", schema).validate(defaults | values)
    return {"action": "accept", "content": dict(content)}


def _read_pairs(text: str) -> dict[str, Any] | None:
    """A JSON object, or words such as `city="New York" days=2`. Anything else is `None`."""
    with suppress(ValueError, RecursionError):
        if text.startswith("{"):
            return dict(json.loads(text))
        return dict(word.split("=", 1) for word in shlex.split(text))
    return None
