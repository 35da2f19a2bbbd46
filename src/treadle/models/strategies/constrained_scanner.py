"""Reading a reply of the `constrained` strategy as it arrives."""

import json
import re
from collections.abc import Callable

from treadle.models.arguments import read_arguments
from treadle.models.strategies.scanner import LABELS, Opened, Reading, Scanner, TextEnded
from treadle.types.data import encodable

NO_TOOL = "none"
"""What a reply names in place of a tool, to give an answer."""
RELATED = "is_related_to_request"
"""The field after a tool's name, in which the model can think better of its choice."""

_HEX = "[0-9a-fA-F]"
# An escape, or a surrogate pair of two, that the text so far ends inside.
_UNFINISHED = rf"\\u(?:[dD][89abAB]{_HEX}{{2}}(?:\\(?:u{_HEX}{{0,3}})?)?|{_HEX}{{0,3}})\Z"
_IN_STRING = re.compile(rf'(?:[^"\\]+|(?!{_UNFINISHED})\\.)*+', re.DOTALL)
_ESCAPES = re.compile(rf'(?:\\u{_HEX}{{4}}|\\["\\/bfnrt])+')
_IN_VALUE = re.compile(r'[^"\[\]{},]*')
_SEPARATORS = re.compile(r"[\s,:]*")
_ANYTHING = re.compile(r".*", re.DOTALL)
_FIRST_KEYS = ("reply", "answer")

_Sink = Callable[[str], object]


class ReplyScanner(Scanner):
    """The grammar is lenient, since a server may take a schema as no more than a hint."""

    def reply(self) -> Reading[None]:
        if key := (yield from self._first_key()):
            yield from self._fields(key)
        else:  # It is prose.
            self._show("".join(self._read))
            yield from self._run(_ANYTHING, self._show)

    def _first_key(self) -> Reading[str | None]:
        yield from self.skip_space()
        if (yield from self.accept("```")):  # llama.cpp's grammar allows a fence.
            yield from self.accept("json")
            yield from self.skip_space()
        if (yield from self.accept("{")):
            yield from self.skip_space()
            for key in _FIRST_KEYS:
                if (yield from self.accept(f'"{key}"')):
                    return key
            rest = self._text[self._at :]
            if rest[:1] == "}" or any(f'"{key}"'.startswith(rest) for key in _FIRST_KEYS):
                raise TextEnded
        return None

    def _fields(self, key: str | None) -> Reading[None]:
        called = False
        while key is not None:
            mark = yield from self._peek()
            if key == "reply" and mark in "[{":
                yield from self.accept("[")
                while (yield from self._peek()) == "{":
                    called |= yield from self._item(may_answer=not called)
                yield from self.accept("]")
            # An answer after calls could only guess their results.
            elif not called and (key == "answer" or (key, mark) == ("reply", '"')):
                yield from self._answer()
            else:
                yield from self._value(len)
            key = yield from self._key()

    def _answer(self) -> Reading[None]:
        if (yield from self.accept('"')):
            yield from self._string(lambda text: self._show(_unescaped(text)))
        elif not (yield from self.accept("null")):
            yield from self._value(self._show)

    def _item(self, may_answer: bool) -> Reading[bool]:
        """Read a call, or the answer that stands for one. Says whether it was a call."""
        name = ""
        written: list[str] = []
        whole = has_strays = answers = False
        try:
            yield from self.accept("{")
            while (key := (yield from self._key())) is not None:
                if key in ("tool", "name") and not name:
                    name = (yield from self._key()) or ""
                    continue
                yield from self._peek()
                if key in ("arguments", "parameters"):
                    if not written:
                        self._pieces.append(Opened(name))
                    yield from self._value(written.append)
                elif key == "answer" and may_answer and not written:
                    answers = True
                    yield from self._answer()
                else:
                    has_strays |= key != RELATED and key not in LABELS
                    yield from self._value(len)
            whole = yield from self.accept("}")
        finally:
            text = "".join(written)
            if is_call := bool(written) or not (answers or name == NO_TOOL):
                # A call that lacks the field may have its arguments further on, outside it.
                is_lacking = not text and self.schemas.get(name, {}).get("properties")
                is_sure = whole and name and not (has_strays or is_lacking)
                arguments = read_arguments(text) if is_sure else None
                self._add_call(name, arguments, text, cut_off=not whole)
        return is_call

    def _key(self) -> Reading[str | None]:
        """The string that comes next, if one does."""
        if (yield from self._peek()) != '"':
            return None
        self._at += 1
        chunks: list[str] = []
        yield from self._string(chunks.append)
        return _unescaped("".join(chunks))

    def _value(self, sink: _Sink) -> Reading[None]:
        """Pass on any one JSON value, as it is written."""
        depth = 0
        while (mark := (yield from self._run(_IN_VALUE, sink))) not in ",]}" or depth:
            sink(mark)
            self._at += 1
            if mark == '"':
                yield from self._string(sink)
                sink(mark)
            depth += (mark in "[{") - (mark in "]}")
            if not depth:
                return

    def _string(self, sink: _Sink) -> Reading[None]:
        """Read through the closing quote. `sink` is never given part of an escape."""
        while (yield from self._run(_IN_STRING, sink)) != '"':
            yield from self._more()
        self._at += 1

    def _peek(self) -> Reading[str]:
        return (yield from self._run(_SEPARATORS, len))

    def _run(self, pattern: re.Pattern[str], sink: _Sink) -> Reading[str]:
        """Pass on what `pattern` matches, as it arrives. Gives the character that stops it."""
        while True:
            run = pattern.match(self._text, self._at)
            assert run
            sink(run[0])
            self._at = run.end()
            if self._at < len(self._text):
                return self._text[self._at]
            yield from self._more()


class TypedReplyScanner(ReplyScanner):
    """For a request with an output schema, where the answer's JSON is the text of the reply."""

    def _answer(self) -> Reading[None]:
        yield from self._value(self._show)


def _unescaped(text: str) -> str:
    return _ESCAPES.sub(lambda escapes: encodable(json.loads(f'"{escapes[0]}"')), text)
