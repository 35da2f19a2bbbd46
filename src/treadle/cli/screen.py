"""The chat's screen: an input that stays at the bottom, while finished text scrolls above it."""

from collections.abc import Callable, Mapping
from io import StringIO
from typing import Protocol

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI, AnyFormattedText, StyleAndTextTuples
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import (
    BufferControl,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.widgets import SearchToolbar
from rich.console import Console, RenderableType

from treadle.cli.display import FRAME
from treadle.cli.text import one_line

_TOO_EARLY = "You typed this before the request was shown. Enter answers with it."


class ScreenOwner(Protocol):
    """What the screen shows, and whom it tells."""

    def preview(self) -> RenderableType: ...
    def prompt(self) -> StyleAndTextTuples: ...
    def status(self) -> str: ...
    def summaries(self) -> Mapping[str, str]: ...
    def question(self) -> str | None:
        """The id of what the next line would answer."""

    def entered(self, line: str) -> bool:
        """Returns whether the line belongs in the history."""

    def interrupt(self) -> bool:
        """Returns whether there was anything to stop."""


class Screen:
    def __init__(self, owner: ScreenOwner, typed_before: list[str]) -> None:
        self._owner = owner
        self._unprinted = StringIO()
        self.console = Console(
            file=self._unprinted, force_terminal=True, markup=False, emoji=False, highlight=False
        )
        history = InMemoryHistory(typed_before)
        self._input = Buffer(history=history, multiline=True, on_text_changed=self._typed)
        self._drawn: str | None = None
        """The question that is on the screen."""
        self._answering: str | None = None
        """The question that was there when the input was begun."""
        self._begun = False
        self._hint = ""
        search = SearchToolbar(backward_search_prompt="search: ")
        typing = Window(
            BufferControl(self._input, search_buffer_control=search.control, preview_search=True),
            wrap_lines=True,
            dont_extend_height=True,
            get_line_prefix=lambda line, wraps: "  " if line or wraps else owner.prompt(),
        )
        parts = [_lines(self._preview), Window(height=1, char="─", style="ansibrightblack"), typing]
        commands = ConditionalContainer(_lines(self._commands), Condition(self._has_matches))
        self.app: Application[None] = Application(
            Layout(HSplit([*parts, search, commands, _lines(self._status)]), typing),
            key_bindings=self._keys(),
            erase_when_done=True,
            min_redraw_interval=FRAME / 3,
            before_render=lambda _: self._print(),
        )

    async def run(self) -> None:
        """Run until `app.exit`. What tools print meanwhile also goes above the input."""
        self._print()
        try:
            with patch_stdout():
                await self.app.run_async()
        finally:
            self._print()

    def _print(self) -> None:
        """Print just before a redraw, so that a block moves out of the preview in one frame."""
        self._drawn = self._owner.question()
        if self._hint == _TOO_EARLY:
            self._answering = self._drawn
        if text := self._unprinted.getvalue():
            self._unprinted.seek(0)
            self._unprinted.truncate()
            self.app.renderer.erase()
            self.app.output.enable_autowrap()
            self.app.output.write_raw(text)
            self.app.output.flush()

    def _typed(self, buffer: Buffer) -> None:
        if not self._begun:
            self._answering = self._drawn
        self._begun = bool(buffer.text)

    def _preview(self) -> AnyFormattedText:
        with self.console.capture() as capture:
            self.console.print(self._owner.preview())
        return ANSI(capture.get())

    def _matches(self) -> dict[str, str]:
        typed = self._input.text
        known = self._owner.summaries() if typed.startswith("/") else {}
        return {name: summary for name, summary in known.items() if name.startswith(typed[1:])}

    def _has_matches(self) -> bool:
        return bool(self._matches())

    def _commands(self) -> AnyFormattedText:
        lines = [f"  /{name:<10}{one_line(it, 200)}" for name, it in self._matches().items()]
        return [("ansicyan", "\n".join(lines))]

    def _status(self) -> AnyFormattedText:
        return [("ansibrightblack", one_line(self._hint or self._owner.status(), 300))]

    def _keys(self) -> KeyBindings:
        keys, buffer = KeyBindings(), self._input
        typing = Condition(lambda: self.app.current_buffer is buffer)

        @keys.add("enter", filter=typing)
        def send(_: KeyPressEvent) -> None:
            line, self._hint = buffer.text.strip(), ""
            if line and self._owner.question() not in (None, self._answering):
                self._hint = _TOO_EARLY
                return
            buffer.reset(append_to_history=bool(line) and self._owner.entered(line))
            self._begun = False

        @keys.add("escape", "enter", filter=typing)
        @keys.add("c-j", filter=typing)
        def new_line(_: KeyPressEvent) -> None:
            buffer.newline(copy_margin=False)

        @keys.add("tab", filter=typing & Condition(self._has_matches))
        def complete(_: KeyPressEvent) -> None:
            buffer.text = f"/{next(iter(self._matches()))} "
            buffer.cursor_position = len(buffer.text)

        @keys.add("c-c", filter=typing)
        @keys.add("<sigint>")
        def interrupt(_: KeyPressEvent) -> None:
            if not self._owner.interrupt():
                self._hint = "" if buffer.text else "Ctrl-D leaves the chat."
                buffer.reset()
                self._begun = False

        @keys.add("c-d", filter=typing & Condition(lambda: not buffer.text))
        def leave(_: KeyPressEvent) -> None:
            self.app.exit()

        @keys.add("c-z")
        def suspend(_: KeyPressEvent) -> None:
            self.app.suspend_to_background()

        return keys


def _lines(text: Callable[[], AnyFormattedText]) -> Window:
    return Window(FormattedTextControl(text), dont_extend_height=True)
