"""Taking a turn as far as it goes for a command that then exits, and saying what it used."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from treadle.cli.app import COMPLETED, FAILED, INTERRUPTED, WAITING
from treadle.cli.launches import store_flag
from treadle.cli.options import user
from treadle.cli.stderr import note, prints_to_stderr
from treadle.cli.text import content_text, inert, print_json
from treadle.errors import ApprovalClosed, ConfigError, TreadleError
from treadle.runtime import RunStream, Session
from treadle.sessions import SessionState
from treadle.types import CallFinished, Pending, Result, TurnEnded
from treadle.types.reply import Charge, Usage, total_cost

_EXIT_CODES = {
    "completed": COMPLETED,
    "failed": FAILED,
    "waiting": WAITING,
    "cancelled": INTERRUPTED,
}
_QUESTIONS = {
    "approval": "Allow it? y, n, or what to do instead: ",
    "answer": "Your answer, or n to decline: ",
    "question": "Your answer: ",
}
OVER = ("completed", "cancelled", "empty")
"""The statuses of a session that has no turn to resume."""
_NOBODY = "Nobody is there to approve or answer it."
_CANCELLED = "The turn was cancelled."


async def take_answer(
    session: Session[Any], request: Pending, typed: str, *, go_on: bool = False
) -> None:
    """Only `y` or `yes` approves. Any other words than `n` or `no` are the reason why not.

    For a request of the kind `answer`, those other words are the answer. A question takes any.
    """
    word = typed.strip().lower()
    if request.kind == "question" or (request.kind == "answer" and word not in ("n", "no")):
        return await session.decide(request.id, True, by=user(), answer=typed, go_on=go_on)
    approved = word in ("y", "yes")
    reason = "" if approved or word in ("n", "no") else typed.strip()
    await session.decide(request.id, approved, by=user(), reason=reason, go_on=go_on)


class TurnPrinter:
    """Shows a turn. A pipe gets the answer alone, with the activity on stderr."""

    def __init__(self, store: object, *, json: bool = False) -> None:
        """`store` is where the session is saved, or `None` if it is not."""
        from treadle.cli.display import Display, terminal  # rich is slow to import.

        self._json = json
        self._store = None if store == "memory" else store
        self._piped = not sys.stdout.isatty()
        self.display = Display(terminal(stderr=self._piped or json), answers=not self._piped)

    async def finish(self, session: Session[Any], run: RunStream[Any] | None = None) -> int:
        """Show a run, or resume the session, and go on after decisions. Returns the exit code."""
        result = await self._watch(run or session.stream())
        while await self._decide(session, result):
            result = await self._watch(session.stream())
        if result.left_out:
            self.display.left_out(result.left_out)
        if self._json:
            self._print_result(result)
        elif result.status == "completed" and (self._piped or not result.steps):
            if result.calls and (await session.state()).turns[-1].input.call and not result.steps:
                return print_outcome(result.calls[-1])  # The turn was a `treadle call`.
            text = result.text if self._piped else inert(result.text)
            print(text.removesuffix("\n"), flush=True)
        if self.display.console.is_terminal and (spent := spending(result.charges)):
            self.display.line(spent, "dim")
        if result.status == "cancelled":
            self.display.line(_CANCELLED, "yellow")
        if self._store is not None and (result.pending or result.waiting_for):
            self.display.waits(await session.state(), store_flag(self._store))
        return _EXIT_CODES[result.status]

    async def _decide(self, session: Session[Any], result: Result[Any]) -> bool:
        """Ask about each open request, if someone is there. Returns whether the turn can go on."""
        if result.status != "waiting" or not result.pending:
            return False
        present = sys.stdin.isatty() and self.display.console.is_terminal and not self._json
        if self._store is not None and not present:
            return False
        for request in result.pending:
            with suppress(ApprovalClosed):  # The request was decided elsewhere meanwhile.
                if not present:
                    await session.decide(request.id, False, by=user(), reason=_NOBODY)
                    continue
                self.display.request(request)
                while typed := await _ask(_QUESTIONS[request.kind]):
                    try:
                        await take_answer(session, request, typed)
                        break
                    except ConfigError as error:  # The answer does not fit.
                        self.display.line(str(error), "red")
                else:
                    return False
        return True

    async def _watch(self, run: RunStream[Any]) -> Result[Any]:
        try:
            apart = prints_to_stderr() if self._json or self._piped else nullcontext()
            is_live = self.display.console.is_terminal and not self._json
            with apart as stdout, self.display.live() if is_live else nullcontext():
                async with run:
                    async for event in run:
                        if self._json:
                            print_json(event, stdout)
                        else:
                            self.display.show(event)
        except TreadleError as error:
            if self._json and error.result:
                self._print_result(error.result, error=str(error))
            raise
        except asyncio.CancelledError:  # Ctrl-C
            if self._json:
                self._print_result(run.result)
            else:
                self.display.show(TurnEnded("cancelled"))  # Prints a partial reply.
                self.display.line(_CANCELLED, "yellow")
            raise
        return run.result

    def _print_result(self, result: Result[Any], **more: str) -> None:
        names = ("status", "session", "text", "pending", "waiting_for", "usage", "cost")
        print_json({"type": "Result"} | {name: getattr(result, name) for name in names} | more)


def print_outcome(finished: CallFinished) -> int:
    """Print the whole result of a call that a person made, and return the exit code."""
    text = finished.full_text or content_text(finished.content)
    if finished.is_error:
        note(f"Error: {text}")
        return FAILED
    print((inert(text) if sys.stdout.isatty() else text).removesuffix("\n"))
    return COMPLETED


async def _ask(question: str) -> str | None:
    """`None` for Ctrl-C or Ctrl-D, which leave the request open."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.input.typeahead import clear_typeahead
    from prompt_toolkit.output import create_output

    prompt: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
    with prompt.input.raw_mode():  # What was typed before the request was shown is no answer to it.
        while prompt.input.read_keys():
            pass
    clear_typeahead(prompt.input)
    with suppress(KeyboardInterrupt, EOFError):
        while not (typed := await prompt.prompt_async(question)).strip():
            pass
        return typed
    return None


def status_of(state: SessionState) -> str:
    """How a session's last turn stands."""
    if state.pending or (state.turn and state.idle):
        return "waiting"
    if not state.idle:
        return "unfinished"
    ended = state.turns[-1].ended if state.turns else None
    return ended.status if ended else "empty"


def charges_of(state: SessionState) -> list[Charge]:
    replies = [it.reply.charge(it.at) for turn in state.turns for it in turn.replies]
    return replies + [it.charge for turn in state.turns for it in turn.spent]


def spending(charges: Sequence[Charge]) -> str:
    """Tokens and cost, or nothing if the model reported none."""
    usage = sum((charge.usage for charge in charges), Usage())
    if not usage.total_tokens:
        return ""
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    cost = total_cost(charges)
    price = "" if cost is None else f" · ${cost:.{4 if cost < 1 else 2}f}"
    return f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out{price}"
