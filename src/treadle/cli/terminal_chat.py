"""A chat on a terminal. It writes to the session's inbox, and shows whatever its log then says."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any

from prompt_toolkit.formatted_text import StyleAndTextTuples
from rich.console import Group, RenderableType
from rich.text import Text

from treadle import types as t
from treadle.agent.failures import own_lines
from treadle.cli.conversation import Conversation
from treadle.cli.display import FRAME, Display
from treadle.cli.launches import store_flag
from treadle.cli.screen import Screen
from treadle.cli.slash_commands import Commands, LeaveChat
from treadle.cli.stderr import Warnings, note
from treadle.cli.text import counted, one_line, quoted, waiting_line
from treadle.cli.turns import charges_of, spending, take_answer
from treadle.errors import ConfigError, TreadleError
from treadle.runtime import Session

RECAP_TURNS = 3
_LABELS = {"approval": "Allow it? ", "answer": "Your answer: ", "question": "Your answer: "}
_WORK = (t.InputQueued, t.TurnStarted, t.TurnResumed, t.Replied, t.CallStarted)


class TerminalChat:
    def __init__(self, conversation: Conversation, typed_before: list[str]) -> None:
        self.chat = conversation
        self.commands = Commands(conversation, self._resume)
        self.screen = Screen(self, typed_before)
        self.display = Display(self.screen.console, inputs=True)
        self._busy_since: float | None = None
        self._asking: list[t.Pending] = []
        self._spent = ""
        self._in_order = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._follower: asyncio.Task[None] | None = None
        self._command: asyncio.Task[Any] | None = None

    async def run(self) -> None:
        agent, loop = self.chat.agent, asyncio.get_running_loop()
        warnings = Warnings(lambda text: loop.call_soon_threadsafe(self._say, text, "yellow"))
        warnings.addFilter(_is_not_in_the_log)
        logging.lastResort = warnings
        self._say(" · ".join(filter(None, [agent.name, agent.description])), "bold")
        self._say("Enter sends, Alt-Enter adds a line, / lists commands, Ctrl-D leaves.", "dim")
        await self._open(recap=True)
        self._spawn(self._animate())
        try:
            await self.screen.run()
            if self._command:
                self._command.cancel()
            async with self._in_order:  # What was entered just before leaving reaches the log.
                pass
        finally:
            logging.lastResort = Warnings()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        if self.chat.saved and (await self.chat.session.state()).started:
            words = quoted(self.chat.launch.name, "--session", self.chat.session.id)
            flag = store_flag(agent.store)
            note(f"\nTo go on: treadle chat {words}{flag if '--store' in flag else ''}")

    # What the screen asks for.

    def preview(self) -> RenderableType:
        parts: list[RenderableType] = [self.display]
        if self._busy_since is not None or self._command:
            seconds = f" {time.monotonic() - self._busy_since:.0f} s" if self._busy_since else ""
            parts += [Text(), self.display.spinner(seconds)]
        width = self.screen.console.width - 12
        waiting = list(self.display.queued.values())[-3:]
        return Group(*parts, *(Text(f"  queued: {one_line(it, width)}", "dim") for it in waiting))

    def prompt(self) -> StyleAndTextTuples:
        if self._asking:
            return [("ansiyellow bold", _LABELS[self._asking[0].kind])]
        return [("ansigreen bold", "› ")]

    def status(self) -> str:
        if self._asking and self._asking[0].kind == "answer":
            return "type the answer, or y once you have visited its link; n declines"
        if self._asking and self._asking[0].kind == "approval":
            return "y allows it, n rejects it, other words say what to do instead, Ctrl-C cancels"
        keys = "a line steers, Ctrl-C cancels" if self._busy_since is not None else ""
        try:
            model = self.chat.agent.current_model.name
        except ConfigError:
            model = "no model: choose one with /model NAME"
        return " · ".join(filter(None, [model, self._spent, keys]))

    def summaries(self) -> Mapping[str, str]:
        return self.commands.summaries

    def question(self) -> str | None:
        return self._asking[0].id if self._asking else None

    def entered(self, line: str) -> bool:
        if self.commands.is_command(line):
            self._spawn(self._run_command(line))
        elif self._asking:
            request = self._asking.pop(0)
            self.display.line(_LABELS[request.kind] + line, "dim")
            self._ask()
            self._spawn(self._answer(request, line, last=not self._asking))
            return False
        else:
            self._spawn(self._send(line))
        return True

    def interrupt(self) -> bool:
        if self._busy_since is not None or self._asking:
            self._asking = []
            self._spawn(self.chat.session.cancel())
        elif self._command:
            self._command.cancel()
        else:
            return False
        return True

    # What the user does.

    async def _send(self, line: str) -> None:
        async with self._in_order:
            session = self.chat.session
            deliver = session.send if self._busy_since is None else session.steer
            await deliver(self.commands.message(line), **self.chat.flags.options)

    async def _answer(self, request: t.Pending, line: str, *, last: bool) -> None:
        async with self._in_order:
            try:
                await take_answer(self.chat.session, request, line, go_on=last)
            except ConfigError:  # The answer does not fit, so the question stands.
                await self._paused(self.chat.session)
                raise

    async def _run_command(self, line: str) -> None:
        async with self._in_order:
            self.display.said(line)
            name, session = line.split()[0][1:], self.chat.session
            if self._busy_since is not None and name in ("new", "undo", "resume"):
                raise ConfigError("A turn is running. Wait for it, or cancel it with Ctrl-C.")
            self._command = asyncio.current_task()
            try:
                if said := await self.commands.run(line):
                    self._say(said, "dim")
            except LeaveChat:
                self.screen.app.exit()
            except TreadleError as error:  # Now, before the next line is taken.
                self._say(f"Error: {error}", "red")
            finally:
                self._command = None
            if self.chat.session is not session:
                await self._open(recap=False)

    def _resume(self) -> None:
        async def resume() -> None:
            try:
                await self.chat.session.resume()
            except TreadleError as error:
                if not error.result:  # Otherwise it is in the log, and has been shown.
                    raise
            finally:
                self._busy_since = None

        self._busy_since = time.monotonic()
        self._spawn(resume())

    # What the session does.

    async def _open(self, *, recap: bool) -> None:
        if self._follower:
            self._follower.cancel()
        session = self.chat.session
        state = await session.state()
        after, self._asking = state.seq, []
        self.display.queued.clear()
        if recap and state.turns:
            first = state.turns[-RECAP_TURNS:][0]
            if (hidden := len(state.turns) - RECAP_TURNS) > 0:
                self._say(f"… {counted(hidden, 'earlier turn')}", "dim")
            for event in await session.events(first.input.seq - 1):
                if event.seq <= after and (event.seq >= first.seq or type(event) is t.InputQueued):
                    self.display.show(event)
            self.display.queued = {
                id: it for id, it in self.display.queued.items() if id in state.queue
            }
        if not state.idle:
            self._say("The last turn has not finished. /resume carries it on.", "yellow")
        await self._paused(session)
        self._spent = spending(charges_of(state))
        self._follower = self._spawn(self._follow(session, after))

    async def _follow(self, session: Session[Any], after: int) -> None:
        async with aclosing(session.follow(after)) as events:
            async for event in events:
                self.display.show(event)
                if isinstance(event, t.TurnEnded | t.TurnPaused):
                    self._busy_since = None
                    for turn in (await session.state()).turns:
                        if turn.ended and turn.ended.seq == event.seq:
                            self.display.left_out(turn.left_out)
                    await self._paused(session)
                elif isinstance(event, _WORK):
                    self._busy_since = self._busy_since or time.monotonic()
                elif isinstance(event, t.ApprovalDecided):  # Perhaps from another process.
                    self._withdraw(event.request_id)
                if isinstance(event, t.Replied | t.Spent):
                    charges = charges_of(await session.state())  # Pricing many takes a while.
                    self._spent = await asyncio.to_thread(spending, charges)
                self.screen.app.invalidate()

    async def _paused(self, session: Session[Any]) -> None:
        self._asking = (state := await session.state()).pending
        for wait in state.waits:
            self._say(waiting_line(wait, store_flag(self.chat.agent.store)), "yellow")
        self._ask()

    def _ask(self) -> None:
        if self._asking:
            self.display.request(self._asking[0])

    def _withdraw(self, id: str) -> None:
        was_shown = self._asking and self._asking[0].id == id
        self._asking = [request for request in self._asking if request.id != id]
        if was_shown:
            self._ask()

    async def _animate(self) -> None:
        while True:
            await asyncio.sleep(FRAME)
            if self._busy_since is not None or self._command:
                self.screen.app.invalidate()

    def _say(self, text: str, style: str = "") -> None:
        self.display.line(text, style)
        self.screen.app.invalidate()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work in the background. If it fails, the error is printed and the chat goes on."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            with suppress(asyncio.CancelledError):
                if error := task.exception():
                    shown = error if isinstance(error, TreadleError) else own_lines(error)
                    self._say(f"Error: {shown}", "red")
            self.screen.app.invalidate()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task


def _is_not_in_the_log(record: logging.LogRecord) -> bool:
    """A turn that failed in the background is logged as well as ended, and is shown once."""
    error = record.exc_info and record.exc_info[1]
    return not (isinstance(error, TreadleError) and record.msg.startswith("A turn of"))
