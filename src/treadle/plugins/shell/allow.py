"""Allow rules. Only a small part of bash is understood, and all else is left to a person."""

import re
from collections.abc import Sequence

from treadle.errors import ConfigError

_TOKEN = re.compile(
    r"""[ \t]*+(?:
        (?P<separator> && | \|\|? | ; | \n )
      | (?: 2>&1 | [12]?>[ ]?/dev/null ) (?= [ \t\n;|] | && | \Z )
      | (?P<word> (?: [\w@%+=:,./^*?~-] | '[^'\0]*+' | "[^"$`\\\0]*+" )++ ) (?! > )
    )""",
    re.VERBOSE | re.ASCII,
)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
# Bash itself runs what these are given, or sets variables from it: `printf -v 'a[$(...)]' x`.
_EVALUATING = frozenset(
    (
        *(".", "[", "alias", "builtin", "command", "compgen", "declare"),
        *("enable", "eval", "exec", "export", "fc", "getopts", "hash", "jobs", "let", "local"),
        *("mapfile", "printf", "read", "readarray", "readonly", "set", "shopt", "source", "test"),
        *("trap", "typeset", "unset", "wait"),
    )
)
# At the start of a command these are syntax, and the words that follow are another command.
_RESERVED = frozenset(
    (
        *("case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function", "if"),
        *("in", "select", "then", "time", "until", "while"),
    )
)

Words = list[str | None]
"""`None` is a word that bash expands, so it may become any words."""


class AllowRules:
    """`git status` covers just that; `git log *` any further arguments too; `*` everything."""

    def __init__(self, rules: Sequence[str]) -> None:
        self.everything = "*" in rules
        self._rules = [_rule(rule) for rule in rules if rule != "*"]

    def cover(self, script: str) -> bool:
        if self.everything:
            return True
        commands = simple_commands(script)
        return bool(commands) and all(
            any(
                words == (command[: len(words)] if more else command) for words, more in self._rules
            )
            for command in commands
        )


def simple_commands(script: str) -> list[Words]:
    """The words of each command in lists and pipelines. Nothing, if the script is anything more."""
    commands: list[Words] = [[]]
    script, at, joint = script.rstrip(" \t\n"), 0, ";"
    while at < len(script):
        if not (token := _TOKEN.match(script, at)):
            return []
        at = token.end()
        if word := token["word"]:
            if not commands[-1] and word in _RESERVED:
                return []
            expands = not set("*?~").isdisjoint(_QUOTED.sub("", word))
            commands[-1].append(None if expands else _QUOTED.sub(r"\1\2", word))
        elif not commands[-1]:
            if token["separator"] != "\n":  # Bash would read `;;` or `|&` as something else.
                return []
        elif token["separator"]:
            commands.append([])
            joint = token["separator"]
    if commands[-1]:
        return commands
    return commands[:-1] if joint == ";" else []


def _rule(rule: str) -> tuple[Words, bool]:
    """Its words, and whether more may follow."""
    text = rule.strip() if isinstance(rule, str) else ""
    commands = simple_commands(text.removesuffix(" *"))
    more = text.endswith(" *")
    if len(commands) != 1 or None in commands[0] or "=" in str(commands[0][0]):
        raise ConfigError(
            f"The allow rule {rule!r} is not one plain command. Write its words, as in "
            "'git status', and end with ' *' to allow any further arguments."
        )
    if more and commands[0][0] in _EVALUATING:
        raise ConfigError(
            f"The allow rule {rule!r} would allow any command, because bash evaluates the "
            f"arguments of {commands[0][0]}. Write them out, with no '*'."
        )
    return commands[0], more
