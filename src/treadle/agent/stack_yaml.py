"""The YAML of a stack file: JSON's types and no others, no key twice, and `${ENV}` in text."""

import os
import re
from typing import Any, ClassVar

import yaml

from treadle.errors import ConfigError

MAX_VALUES = 100_000

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*)|((?<=[A-Z0-9_])[-:?=+][^}]*))?\}")
# YAML 1.1, which PyYAML follows, also reads `no` as false, `12:30` as 750 and `010` as 8.
# `+4915112345` stays text, since as a number it would lose its sign.
_SCALARS = {
    "null": r"~|null|Null|NULL",  # Not a value left blank: `max_steps:` must not lift the limit.
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+",
    "float": r"[-+]?([0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"({it})$")) for tag, it in _SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                line = key.start_mark.line + 1
                raise ConfigError(f"line {line} gives {key.value!r} a second time. Keep one.")
            seen.add(str(key.value))
        return node


def read_yaml(text: str, *, variables: bool = True) -> Any:
    left = MAX_VALUES

    def expanded(value: Any, key: str) -> Any:
        nonlocal left
        if (left := left - 1) < 0:  # A few aliases can stand for billions.
            raise ConfigError(f"it holds over {MAX_VALUES:,} values. Move the data to a file.")
        if isinstance(value, dict):
            return {str(name): expanded(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [expanded(item, key) for item in value]
        if isinstance(value, str) and variables:
            return _VARIABLE.sub(lambda match: _variable(match, key), value)
        return value

    try:
        # YAML refuses a tab even at the end of a line, where nobody can see it.
        return expanded(yaml.load(re.sub(r"(?<![ \t])[ \t]+$", "", text, flags=re.M), _Loader), "")
    except RecursionError:
        raise ConfigError("it nests too deeply, or an alias holds itself.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "it"
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        remedy = "Indent with spaces, and put quotes around text that has ': ' or braces in it."
        if unseen := re.search("(^ *|:)\xa0", text, re.M):  # As copied from a web page.
            line = text.count("\n", 0, unseen.end()) + 1
            remedy = f"Line {line} has a no-break space. Type a plain one in its place."
        raise ConfigError(f"{place} is not YAML: {problem}. {remedy}") from None


def _variable(match: re.Match[str], key: str) -> str:
    escaped, name, default, unknown_form = match.groups()
    if escaped:
        return match[0][1:]
    if unknown_form:
        raise ConfigError(
            f"`{key}` has {match[0]}. Write ${{{name}}} or ${{{name}:-default}}, or ${match[0]} "
            "for that text."
        )
    if name == "PWD":  # Only a shell keeps the variable true.
        return os.getcwd()
    if default is not None:
        return os.environ.get(name) or default
    if not os.environ.get(name):  # An empty one would quietly leave a limit or a store out.
        raise ConfigError(
            f"`{key}` uses ${{{name}}}, which is empty or not set. Set it, put it in a .env beside "
            f"this file, or write ${{{name}:-default}}."
        )
    return os.environ[name]
