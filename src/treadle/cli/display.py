"""A session's events, as lines in a terminal."""

import asyncio
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions, Group, NewLine, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment
from rich.text import Text

from treadle import types as t
from treadle.cli.blocks import Blocks
from treadle.cli.text import (
    as_json,
    call_line,
    content_text,
    counted,
    inert,
    one_line,
    visible,
    waiting_line,
)
from treadle.sessions import SessionState

RESULT_LINES = 5
PREVIEW_LINES = 12
FRAME = 0.1
"""Seconds between two redraws."""
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_GUTTER = "  │ "


def terminal(*, stderr: bool = False) -> Console:
    """Under FORCE_COLOR rich would take a log file for a terminal, and ask its questions there."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, force_terminal=is_terminal, markup=False, emoji=False, highlight=False
    )


class Display:
    """Prints what is finished. As a renderable, it is a preview of what is not."""

    def __init__(
        self,
        console: Console,
        *,
        answers: bool = True,
        inputs: bool = False,
        whole: bool = False,
        indent: int = 0,
    ) -> None:
        """Without `answers`, a reply that calls nothing is left for the caller to print.

        With `inputs`, what the user said and how turns ended are printed too. With `whole`, no
        call or result is shortened.
        """
        self.console = console
        self._doing = "working"
        self._answers = answers
        self.queued: dict[str, str] = {}
        """Messages that no turn has taken yet."""
        self.framed = False
        """Whether blocks wait for `catch_up`, because each print redraws a preview too."""
        self._waiting: list[RenderableType] = []
        self._inputs = inputs
        self._whole = whole
        self._indent = indent
        self._blocks = Blocks()
        self._kind = "text"
        self._held: list[str] = []
        self._streamed = {"text": 0, "reasoning": 0}
        self._calls: dict[str, t.ToolCall] = {}
        """The calls that have not been printed."""
        self._hosted: set[str] = set()
        """The hosted calls of this reply that have been printed."""
        self._last = ""
        """The kind of the last thing printed or, for a call, its id."""
        self._group = ""
        self._output = ""
        self._children: dict[str, Display] = {}

    def show(self, event: t.Event | t.LiveEvent) -> None:
        match event:
            case t.TextDelta():
                self._write("text", event.text)
            case t.ReasoningDelta():
                self._write("reasoning", event.text)
            case t.BlockStart(kind="call"):
                self._flush()
                self._doing = f"calling {event.name}"
            case t.HostedProgress():
                self._doing = f"running {event.call.name}"
                if event.call.result is not None:
                    self._hosted_call(event.call)
            case t.Replied():
                self._replied(event)
            case t.Retrying():
                self._end_reply(keep=False)
                self.line(f"{event.reason} Trying again in {event.delay:.0f} s.", "yellow")
            case t.Interrupted():
                self._write("text", event.text[self._streamed["text"] :])
                self._end_reply(keep=True)
            case t.CallAsked():
                self._calls[event.call_id] = event.call
            case t.CallStarted():
                call = self._calls.pop(event.call_id, None)
                arguments = call.arguments if call else event.arguments
                self._call(event.call_id, event.name, arguments)
                self._doing = f"running {event.name}"
            case t.OutputDelta():
                self._output = (self._output + event.text)[-2000:]
            case t.CallFinished():
                self._finished(event)
            case t.ChildEvent():
                self.catch_up()
                if event.call_id not in self._children:
                    child = Display(self.console, answers=False, indent=self._indent + 4)
                    self._children[event.call_id] = child
                self._children[event.call_id].show(event.event)
            case t.Reminded():
                self.line(f"Told the model: {one_line(event.text, 300)}", "dim")
            case t.HandedOff():
                self.line(f"{event.agent} takes the conversation over.", "dim")
            case t.Seeded() if self._inputs:
                for message in event.messages:
                    show = self.said if message.role == "user" else self.line
                    if message.text:
                        show(message.text)
            case t.Compacted():
                self.line("The history was compacted.", "dim")
            case t.TurnEnded():
                self._end_reply(keep=True)
                self._calls.clear()
                if event.value and self._inputs:
                    self.line(f"Result: {event.value[1]}", "bold")
                if self._inputs and event.status == "cancelled":
                    self.line("The turn was cancelled.", "yellow")
                elif self._inputs and event.status == "failed":
                    self.line(f"Error: {event.error or event.error_type}", "red")
            case t.InputQueued() if self._inputs and event.message:
                parts = [it for it in event.message.parts if isinstance(it, t.Content)]
                self.queued[event.id] = "(scheduled) " * event.scheduled + content_text(parts)
            case t.InputTaken() if event.input_id in self.queued:
                self.said(self.queued.pop(event.input_id))
            case t.ApprovalDecided() if self._whole:
                yes, no = "Answered" if event.answer else "Approved", "Rejected"
                did = "The logged result was kept" if event.keep else yes if event.approved else no
                self.line(f"{did} by {event.by}.", "yellow")
            case t.CallResolved():
                found = content_text(event.content)
                self.line(f"{event.by} settled call {event.call_id}: {found}", "yellow")

    def line(self, text: str, style: str = "") -> None:
        self._print(Text(inert(text), style), "line")

    def left_out(self, parts: Sequence[t.Part]) -> None:
        """Tell the user what of their message the model did not get."""
        for part in parts:
            if isinstance(part, t.Content):
                what = one_line(content_text([part]), 80)
                self.line(
                    f"The model did not get all of this part of your message: {what}", "yellow"
                )

    def said(self, text: str) -> None:
        """A message of the user's."""
        if not self._whole and (more := text.count("\n") - 2 * RESULT_LINES) > 0:
            text = text.rsplit("\n", more)[0] + f"\n… {counted(more, 'more line')}"
        text = inert(text).replace("\n", "\n  ")
        self._print(Text.assemble(("› ", "bold green"), (text, "bold")), "said")

    def request(self, request: t.Pending, footer: str = "") -> None:
        self._print(_request_view(request, footer, self.console), "request")

    def waits(self, state: SessionState, store_flag: str) -> None:
        """All that a session waits for, each with the command that gives it that."""
        for request in state.pending:
            self.request(request, waiting_line(request, store_flag))
        for wait in state.waits:
            self.line(waiting_line(wait, store_flag), "yellow")

    def catch_up(self) -> None:
        """Print the blocks that have waited for a frame."""
        if waiting := self._waiting:
            self._waiting = []
            self.console.print(Group(*waiting))

    def spinner(self, note: str = "") -> RenderableType:
        """A line that says what the agent is doing."""
        frame = _SPINNER[int(time.monotonic() / FRAME) % len(_SPINNER)]
        return Text(f"{frame} {one_line(self._doing, 60)}{note}", "dim")

    @contextmanager
    def live(self) -> Iterator[None]:
        """Keep the unfinished part of a reply, and a spinner, beneath what has been printed.

        The event loop redraws them, since `Live`'s own thread would read them as they change.
        """
        from rich.live import Live  # Slow to import, and a pipe has no use for it.

        live = Live(console=self.console, auto_refresh=False, transient=True)

        async def redraw() -> None:
            while True:
                self.catch_up()
                live.update(Group(self, self.spinner()), refresh=True)
                await asyncio.sleep(FRAME)

        redrawing, self.framed = asyncio.create_task(redraw()), True
        try:
            with live:
                yield
        finally:
            redrawing.cancel()
            self.framed = False
            self.catch_up()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        room = max(min(PREVIEW_LINES, console.height - 8), 1)
        if self._output:
            preview: RenderableType = Padding(Text(inert(self._output.rstrip()), "dim"), (0, 4))
            room = min(room, RESULT_LINES)
        elif text := self._blocks.tail(room).strip("\n"):
            preview = self._styled(text)
            yield Segment.line()
        else:
            return
        for line in console.render_lines(preview, options.update(height=None), pad=False)[-room:]:
            yield from (*line, Segment.line())

    @property
    def _room(self) -> int:
        """The width of a result's lines."""
        return max(self.console.width - self._indent - 5, 20)

    def _write(self, kind: str, text: str) -> None:
        if not text:
            return
        if kind != self._kind:
            self._flush()
        self._kind, self._doing = kind, "writing" if kind == "text" else "thinking"
        self._streamed[kind] += len(text)
        for block in self._blocks.feed(text):
            self._block(block)

    def _flush(self) -> None:
        self._block(self._blocks.flush())

    def _block(self, text: str) -> None:
        if text.strip() and self._kind == "text" and not self._answers:
            self._held.append(text)
        elif text.strip():
            self._print(self._styled(text), "block")

    def _styled(self, text: str) -> RenderableType:
        if self._kind == "reasoning":
            return Text(inert(text), "dim italic")
        if not self.console.is_terminal:
            return Text(inert(text))
        from treadle.cli.markdown import MarkdownBlock  # Slow to import, so a pipe does not.

        return MarkdownBlock(text)

    def _replied(self, event: t.Replied) -> None:
        reply = event.reply
        for call in reply.hosted_calls:
            self._hosted_call(call)
        self._hosted.clear()
        reasoning = "" if event.private else reply.reasoning
        for kind, whole in (("reasoning", reasoning), ("text", reply.text)):
            if kind == "text" or not any(self._streamed.values()):
                self._write(kind, whole[self._streamed[kind] :])  # Deltas may have been missed.
        if event.unfinished:
            self._streamed = dict.fromkeys(self._streamed, 0)
        else:
            self._end_reply(keep=bool(reply.tool_calls))
        for image in reply.images:
            self.line(f"The model made an image: {image.label}.", "dim")
        self._calls = dict(zip(event.call_ids, reply.tool_calls, strict=False))

    def _hosted_call(self, call: t.HostedCall) -> None:
        if call.id not in self._hosted:
            self._hosted.add(call.id)
            self._flush()
            self._call(call.id, call.name, call.arguments)
            if call.result:
                id, content = t.CallId(call.id), (t.Text(call.result),)
                self._finished(
                    t.CallFinished(id, call.name, "error" if call.is_error else "ok", content)
                )

    def _end_reply(self, *, keep: bool) -> None:
        self._flush()
        held, self._held, self._kind = self._held, [], "text"
        for text in held if keep else ():
            self._print(self._styled(text), "block")
        self._streamed, self._doing = dict.fromkeys(self._streamed, 0), "working"

    def _call(self, id: str, name: str, arguments: dict[str, object] | None) -> None:
        line = call_line(name, arguments)
        line = inert(line) if self._whole else one_line(line, 2 * self.console.width - 8)
        text = Text(f"→ {line}", "cyan")
        text.stylize("bold", 2, 2 + len(name))
        self._print(text, id, group="call")

    def _finished(self, event: t.CallFinished) -> None:
        if call := self._calls.pop(event.call_id, None):
            self._call(event.call_id, call.name, call.arguments)
        children = self._children.pop(event.call_id, None)
        self._output, self._doing = "", "working"
        lines = content_text(event.content).strip("\n").split("\n")
        if not self._whole:
            width, more = self._room, len(lines) - RESULT_LINES
            width *= 3 if len(lines) == 1 else 1
            lines = [
                it if len(it) <= width else f"{it[: width - 1]}…" for it in lines[:RESULT_LINES]
            ]
            lines += [f"… {counted(more, 'more line')}"] * (more > 0)
        labels = [event.name] * (self._last != event.call_id or bool(children))
        labels += [event.outcome.replace("_", " ")] * event.is_error
        text = "".join(f"{label}: " for label in labels) + "\n".join(lines)
        shown = Text(inert(text), "red" if event.is_error else "dim")
        if self.console.is_terminal:
            shown = Text("\n").join(shown.wrap(self.console, self._room))
        shown = Text("  ← ", shown.style) + Text("\n    ").join(shown.split(allow_blank=True))
        self._print(shown, "", "call")

    def _print(self, what: RenderableType, last: str, group: str = "") -> None:
        """A blank line parts blocks, and groups of lines of different kinds."""
        group, console = group or last, self.console
        apart = group != self._group or group in ("block", "request")
        if console.is_terminal and self._group and apart:
            self._waiting.append(NewLine())
        self._last, self._group = last, group
        if self._indent:
            what = Padding(what, (0, 0, 0, self._indent), expand=False)
        if not console.is_terminal:
            return console.print(what, soft_wrap=isinstance(what, Text))
        self._waiting.append(what)
        if not (self.framed and group == "block"):
            self.catch_up()


def _request_view(request: t.Pending, footer: str, console: Console) -> Text:
    """A request for approval. Nothing in it is shortened or hidden, since a person agrees to it."""
    tool = visible(one_line(request.tool, 200))
    why = "needs your answer." if request.kind == "answer" else request.reason
    reason = one_line(why.removeprefix(f"{request.tool} "), 500)
    lines = [Text(f"? {tool}", "bold yellow")]
    if reason:
        lines[0].append(f" {reason}" if reason[:1].islower() else f": {reason}", "not bold")
    lines += [Text(f"  {visible(one_line(request.summary, 500))}")] * bool(request.summary)
    width = console.width if console.is_terminal else None
    for name, value in (request.arguments | (request.unmasked or {})).items():
        lines += _argument(name if name.isidentifier() else as_json(name), value, width)
    if width and len(lines) > console.height - 6:  # The question and the input need room too.
        lines.append(Text(f"This call of {tool} has {len(lines):,} lines. Scroll up.", "bold red"))
    lines += [Text(inert(footer))] * bool(footer)
    return Text("\n").join(lines)


def _argument(name: str, value: object, width: int | None) -> list[Text]:
    """Each line of a value that takes several is marked, so none can pass for an argument."""
    bare = isinstance(value, str) and value.strip() and ("\n" in value or value == value.strip())
    rows = [
        visible(row.expandtabs(4)) for row in str(value if bare else as_json(value)).split("\n")
    ]
    label = f"  {visible(name)}: "
    if len(rows) == 1 and not (width and cell_len(label + rows[0]) > width):
        return [Text.assemble((label, "yellow"), rows[0])]
    lines = [Text(label.rstrip(), "yellow")]
    for row in rows:
        first, *rest = (chop_cells(row, max(width - len(_GUTTER), 2)) if width else [row]) or [""]
        lines.append(Text.assemble((_GUTTER, "yellow"), first))
        lines += [Text.assemble(("  ↪ ", "yellow"), piece) for piece in rest]
    return lines
