"""What the source says of a function or a class: docstrings and `#` comments."""

import inspect
import linecache
import re
from collections.abc import Collection
from itertools import islice, takewhile
from types import CodeType
from typing import Any

_HEADING = r"(?:(?:Keyword )?Arg(?:ument)?s|Parameters|Params|Attributes)"
_NUMPY_LINE = r"(?:\**\w+(?:, *\w+)*(?: *:.*)?|[ \t].*)?\n(?!-{3})"
# Where each style lists parameters, under the name that docstring-parser has for it.
_PARAMETERS = (
    rf"(?m)(?P<GOOGLE>^{_HEADING}:[ \t]*\n(?:(?:[ \t].*)?\n)+)"
    rf"|(?P<NUMPYDOC>^{_HEADING}[ \t]*\n-+[ \t]*\n(?:{_NUMPY_LINE})+)"
    r"|(?P<REST>(?:^:(?:param|parameter|arg|argument|key|keyword|type) .*\n(?:[ \t].*\n)*)+)"
    r"|(?P<EPYDOC>(?:^@(?:param|type) .*\n(?:[ \t].*\n)*)+)"
)
_STRING_OR_COMMENT = r"""(#.*)|("{3}|'{3}|"|')(?:\\.|[^\\])*?\2"""
_DECLARED = r"(?:^|[(,])\s*(\w+)\s*(?=[:=,)]|$)"
_DIRECTIVE = r"#\s*(?:!|-\*-|noqa\b|(?:type|pragma|pylint|pyright|ruff|fmt|mypy):|[-=#*%]{2})"


def describe(
    source: Any, docstring: str | None = None, names: Collection[str] = ()
) -> tuple[str, dict[str, str]]:
    """The description of a function or class, and those of its parameters or fields.

    The source file is read only if the docstring leaves out the summary or one of `names`.
    """
    written = docstring or (_own_docstring(source) if isinstance(source, type) else source.__doc__)
    summary, parameters = _parse(inspect.cleandoc(written or ""))
    is_complete = summary and all(name in parameters for name in names)
    if not is_complete and isinstance(code := getattr(source, "__code__", None), CodeType):
        above, commented = _comments(code, source.__globals__, names)
        return summary or above, commented | parameters
    return summary, parameters


def _own_docstring(cls: type) -> str:
    written = cls.__doc__ or ""
    # Dataclasses, named tuples and enums make one up.
    made_up = written.startswith(f"{cls.__name__}(") or written == "An enumeration."
    return "" if made_up else written


def _parse(docstring: str) -> tuple[str, dict[str, str]]:
    """Only the parameters are taken out: the parser would drop prose under other headings."""
    described: dict[str, str] = {}

    def take_out(section: re.Match[str]) -> str:
        from docstring_parser import DocstringStyle, ParseError, parse

        # The parser strips the indentation of every line but the first.
        listed = "\n" + section[0].removeprefix("Keyword ")
        try:
            entries = parse(listed, DocstringStyle[section.lastgroup or ""]).params
        except ParseError:
            entries = []
        for entry in entries:
            if text := " ".join((entry.description or "").split()):
                # NumPy's style lets several share a description, as in `x, y : int`.
                described.update(dict.fromkeys(entry.arg_name.replace(",", " ").split(), text))
        return "" if entries else section[0]

    rest = re.sub(_PARAMETERS, take_out, f"{docstring}\n") if "\n" in docstring else docstring
    return rest.strip(), described


def _comments(
    code: CodeType, module: dict[str, Any], names: Collection[str]
) -> tuple[str, dict[str, str]]:
    """The comment above a function, and those above or beside the parameters in `names`."""
    lines = linecache.getlines(code.co_filename, module) if code.co_name != "<lambda>" else []
    first = code.co_firstlineno - 1
    above = list(takewhile(_is_comment, reversed(lines[:first])))[::-1]
    found: dict[str, list[str]] = {}
    waiting, latest, in_def = above, list[str](), False
    held = ""
    for line in islice(lines, first, None):
        held += line
        if held.count('"""') % 2 or held.count("'''") % 2:
            continue  # A string goes on in the next line.
        source, mark, comment = re.sub(_STRING_OR_COMMENT, r"\1", held).partition("#")
        held = ""
        if not in_def and re.match(r"\s*(async\s+)?def\s", source):
            waiting, in_def = [], True
        for name in re.findall(_DECLARED, source) if in_def else ():
            if name in names and name not in found:
                latest, waiting = found.setdefault(name, waiting), []
        if in_def and re.search(r"\)\s*(->.*)?:(\s|$)", source):
            break
        (latest if source.strip() else waiting).append(mark + comment)
    return _prose(above), {name: text for name, said in found.items() if (text := _prose(said))}


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _prose(comments: list[str]) -> str:
    kept = (comment.strip() for comment in comments)
    words = (line.lstrip("#: ") for line in kept if not re.match(_DIRECTIVE, line))
    return " ".join(filter(None, words))
