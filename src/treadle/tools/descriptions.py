"""What the source says of a function or a class: docstrings and `#` comments."""

import inspect
import linecache
import re
from itertools import islice, takewhile
from types import CodeType
from typing import Any

_HEADING = r"(?:Args|Arguments|Parameters|Params|Attributes)"
# Where Google's, NumPy's and the reST and Epydoc styles list parameters.
_PARAMETERS = (
    rf"(?m)^{_HEADING}:[ \t]*\n(?:(?:[ \t].*)?\n)+"
    rf"|^{_HEADING}[ \t]*\n-+[ \t]*\n(?:(?!.+\n-{{3}}).*\n)+"
    r"|^[:@](?:param|parameter|arg|argument|type) .*\n(?:[ \t].*\n)*"
)
_DIRECTIVE = r"#\s*(?:!|-\*-|noqa\b|(?:type|pragma|pylint|pyright|ruff|fmt|mypy):|[-=#*%]{2})"


def describe(source: Any, docstring: str | None = None) -> tuple[str, dict[str, str]]:
    """The description of a function or class, and those of its parameters or fields."""
    written = docstring or (_own_docstring(source) if isinstance(source, type) else source.__doc__)
    summary, parameters = _parse(inspect.cleandoc(written or ""))
    if isinstance(code := getattr(source, "__code__", None), CodeType):
        above, commented = _comments(code, source.__globals__)
        return summary or above, commented | parameters
    return summary, parameters


def _own_docstring(cls: type) -> str:
    written = vars(cls).get("__doc__") or ""
    # Dataclasses, named tuples and enums make one up.
    made_up = written.startswith(f"{cls.__name__}(") or written == "An enumeration."
    return "" if made_up else written


def _parse(docstring: str) -> tuple[str, dict[str, str]]:
    """Only the parameters are taken out: the parser would drop prose under other headings."""
    listed = "".join(re.findall(_PARAMETERS, f"{docstring}\n")) if "\n" in docstring else ""
    if not listed:
        return docstring.strip(), {}
    import docstring_parser

    try:
        # The parser strips the indentation of every line but the first.
        entries = docstring_parser.parse(f"\n{listed}").params
    except docstring_parser.ParseError:
        entries = []
    if not entries:
        return docstring.strip(), {}
    described = {each.arg_name: " ".join((each.description or "").split()) for each in entries}
    rest = re.sub(_PARAMETERS, "", f"{docstring}\n").strip()
    return rest, {name: text for name, text in described.items() if text}


def _comments(code: CodeType, module: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """The comment above a function, and those above or beside its parameters."""
    if code.co_name == "<lambda>":
        return "", {}
    lines = linecache.getlines(code.co_filename, module)
    first = code.co_firstlineno - 1
    above = list(takewhile(_is_comment, reversed(lines[:first])))[::-1]
    header = []
    for line in islice(lines, first, None):
        header.append(line)
        if not _is_comment(line) and re.search(r"\)\s*(->.*)?:(\s|$)", line):
            break
    if not any("#" in line for line in header):
        return _prose(above), {}
    under_decorators, parameters = _header_comments(lines[first:])
    return _prose(above + under_decorators), parameters


def _header_comments(lines: list[str]) -> tuple[list[str], dict[str, str]]:
    import tokenize

    above: list[str] = []
    waiting: list[str] = []
    found: dict[str, list[str]] = {}
    depth, in_def, expects_name, last = 0, False, True, ""
    try:
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                if in_def:
                    beside = last and not _is_comment(token.line)
                    (found[last] if beside else waiting).append(token.string)
                elif depth == 0 and _is_comment(token.line):
                    above.append(token.string)
            elif token.type == tokenize.NAME:
                if in_def and depth == 1 and expects_name:
                    last, expects_name = token.string, False
                    found[last], waiting = waiting, []
                in_def = in_def or token.string == "def"
            elif token.type == tokenize.OP:
                depth += (token.string in "([{") - (token.string in ")]}")
                if in_def and depth == 0 and token.string == ")":
                    break
                if in_def and depth == 1 and token.string in "(,":
                    expects_name = True
    except (tokenize.TokenError, SyntaxError):  # The file has changed since it was imported.
        return [], {}
    return above, {name: text for name, said in found.items() if (text := _prose(said))}


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _prose(comments: list[str]) -> str:
    kept = (comment.strip() for comment in comments)
    words = (line.lstrip("#: ") for line in kept if not re.match(_DIRECTIVE, line))
    return " ".join(filter(None, words))
