"""A reply that opens with `<think>` holds its reasoning inline."""

from collections.abc import Callable

OPEN, CLOSE = "<think>", "</think>"
Write = Callable[[str], object]


def unopened_thought(text: str) -> tuple[str, str] | None:
    """Where a template opens the tag: the reasoning and the answer, unless the tag is quoted."""
    thought, _, answer = text.partition(CLOSE)
    stands_alone = answer.startswith("\n\n") or (thought.endswith("\n") and answer[:1] in "\n")
    if not stands_alone or OPEN in thought or thought.count("```") % 2:
        return None
    return thought, answer.lstrip()


class ThinkTags:
    """`feed` steps through three states and ends as `text` itself, so plain text pays nothing."""

    def __init__(self, text: Write, reasoning: Write) -> None:
        self.feed: Write = self._opening
        self.found = False
        self._text, self._reasoning = text, reasoning
        self._blanks: list[str] = []
        self._held = ""

    def flush(self) -> None:
        """Hand over what was held back because it might have become a tag."""
        if not (self._blanks or self._held):
            return
        held, self._blanks, self._held = "".join(self._blanks) + self._held, [], ""
        if held and self.found:
            self._reasoning(held)
        elif held:
            self.feed = self._text
            self.feed(held)

    def close(self) -> None:
        """Flush, and undo the reference cycles that would keep a reply's pieces in memory."""
        self.flush()
        self.feed = self._reasoning = self._text

    def _opening(self, piece: str) -> None:
        if not self._held and not piece.strip():
            self._blanks.append(piece)
            return
        self._held += piece
        start = self._held.lstrip()
        if start.startswith(OPEN):
            self._blanks, self._held, self.found, self.feed = [], "", True, self._inside
            self.feed(start.removeprefix(OPEN))
        elif not OPEN.startswith(start):
            self.flush()

    def _inside(self, piece: str) -> None:
        thought, closed, rest = (self._held + piece).partition(CLOSE)
        self._held = ""
        if not closed and (at := thought.rfind("<")) >= 0 and CLOSE.startswith(thought[at:]):
            thought, self._held = thought[:at], thought[at:]
        if thought:
            self._reasoning(thought)
        if closed:
            self.feed = self._after
            self.feed(rest)

    def _after(self, piece: str) -> None:
        if piece := piece.lstrip():
            self.feed = self._text
            self.feed(piece)
