"""`treadle call`."""

from collections import deque
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from treadle.cli.app import COMPLETED
from treadle.cli.conversation import PrincipalId, Scopes, SessionOptions
from treadle.cli.options import AgentName, AgentOptions, StoreName
from treadle.cli.stderr import prints_to_stderr
from treadle.cli.text import inert, tool_list
from treadle.cli.turns import print_outcome
from treadle.errors import ConfigError, unknown_name
from treadle.types.schemas import Schema


async def call(
    agent: AgentName,
    tool: str | None = None,
    /,
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    session: str | None = None,
    principal: PrincipalId = None,
    scope: Scopes = (),
    store: StoreName = None,
) -> int:
    """Run one of an agent's tools, with no model.

    Args:
        tool: Leave it out to list the tools.
        arguments: Its parameters, in order or as --name value, or one JSON object.
        session: Log the call in this session.
    """
    options = AgentOptions(store=store)
    async with options.load(agent) as loaded:
        tools = {each.name: each for each in await loaded.available_tools()}
        if tool is None:
            print(inert(tool_list(tools.values())))
            return COMPLETED
        if tool not in tools:
            raise ConfigError(unknown_name("tool", tool, tools))
        schema = tools[tool].spec.parameters
        given = read_arguments(arguments, schema)
        own = {"session": session, "principal": principal, "scope": scope, "store": store}
        for name, value in own.items():
            if value and name in schema.get("properties", ()) and name not in given:
                raise ConfigError(
                    f"--{name} is an option of this command, and a parameter of {tool}. "
                    f"Give the tool's after --, as in: -- --{name} VALUE."
                )
        # A call that may have to wait for approval needs somewhere to wait.
        no_save = session is None and not tools[tool].approval
        flags = SessionOptions(session=session, no_save=no_save, principal=principal, scope=scope)
        conversation = await flags.open(loaded, agent, options)
        conversation.check_principal([tools[tool]])
        conversation.remember()
        with prints_to_stderr():
            result = await conversation.session.call(tool, given, surface="cli")
        if result.status == "completed":
            return print_outcome(result.calls[-1])
        return await conversation.printer().finish(conversation.session)


def read_arguments(words: Sequence[str], schema: Schema) -> dict[str, Any]:
    """A tool's arguments from the command line's words. The pipeline checks them."""
    fields: dict[str, Schema] = schema.get("properties", {})
    if len(words) == 1 and isinstance(whole := _json(words[0]), dict):
        first = next(iter(fields.values()), {})
        if not fields or (
            whole.keys() <= fields.keys() and (whole or "object" not in _types(first))
        ):
            return whole
    texts: dict[str, list[str]] = {}
    positional, left = deque[str](), deque(words)
    while left:
        if (word := left.popleft()).startswith("--") and word[2:3].isalpha():
            name, value = _flag(word[2:], left, schema)
            texts.setdefault(name, []).append(value)
        else:
            positional.append(word)
    for name in [name for name in fields if name not in texts]:
        if positional:
            texts[name] = [positional.popleft()]
            while positional and _types(fields[name]) - {"null"} == {"array"}:
                if texts[name][0].startswith("["):
                    break
                texts[name].append(positional.popleft())
    if positional:
        raise ConfigError(
            f"There is no parameter left for {positional[0]!r}. The tool takes: "
            f"{', '.join(fields) or 'none'}. Put quotes around text with spaces."
        )
    return {name: _value(name, given, fields.get(name, {})) for name, given in texts.items()}


def _flag(flag: str, left: deque[str], schema: Schema) -> tuple[str, str]:
    fields = schema.get("properties", {})
    written, equals, value = flag.partition("=")
    name = written if written in fields else written.replace("-", "_")
    if name not in fields:
        if not equals and "boolean" in _types(fields.get(name.removeprefix("no_"), {})):
            return name.removeprefix("no_"), "false"
        if schema.get("additionalProperties") is False:
            raise ConfigError(unknown_name("parameter", written, fields))
    if equals:
        return name, value
    if _types(fields.get(name, {})) - {"null"} == {"boolean"}:
        return name, left.popleft() if left and left[0].lower() in ("true", "false") else "true"
    if not left:
        raise ConfigError(f"--{written} needs a value.")
    return name, left.popleft()


def _value(name: str, texts: list[str], schema: Schema) -> Any:
    types = _types(schema)
    if "array" in types and (len(texts) > 1 or types <= {"array", "null"}):
        if len(texts) == 1 and isinstance(whole := _json(texts[0]), list):
            return whole
        items: Schema = next((it["items"] for it in _members(schema) if it.get("items")), {})
        return [_value(name, [text], items) for text in texts]
    if len(texts) > 1:
        raise ConfigError(f"--{name} is given twice, and takes one value.")
    return texts[0] if "string" in types else _json(texts[0])


def _json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


def _members(schema: Any) -> list[Schema]:
    members = schema.get("anyOf", [schema]) if isinstance(schema, dict) else ()
    return [member for member in members if isinstance(member, dict)]


def _types(schema: Any) -> set[str]:
    named = [member.get("type", []) for member in _members(schema)]
    return {name for each in named for name in ([each] if isinstance(each, str) else each)}
