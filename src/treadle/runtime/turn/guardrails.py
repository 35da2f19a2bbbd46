"""The checks that a message or a result passes on its way to the model, and an answer going out."""

import asyncio
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.errors import Blocked, ConfigError, LimitReached
from treadle.prompts.messages import user_message
from treadle.runtime.hooks import Call
from treadle.runtime.runtime import Runtime
from treadle.runtime.turn.turn import Caller, Turn, find_deps, find_instructions, running_turn
from treadle.sessions.log import Log
from treadle.sessions.state import TurnState
from treadle.tools import ToolReturn
from treadle.tools.calling import call_maybe_async
from treadle.tools.lossless import lossless
from treadle.tools.signature import parameters_of
from treadle.types import Event, InputChecked, InputQueued, Message, Spent, Text
from treadle.types.data import encodable

_BLOCKED = Message("user", "[A check blocked this message.]")


class _Screening(Turn):
    """The turn that checks see before their message is logged. It writes nothing."""

    async def record(self, *events: Event, durable: bool = False) -> None:
        self.held += events


async def screened(
    runtime: Runtime, log: Log, caller: Caller, queued: InputQueued
) -> tuple[InputQueued, Blocked | None]:
    """An input as its checks leave it, and their error if they block it.

    A log is never rewritten, so what a check masks or blocks must not get into it.
    """
    turn, blocked = _Screening(runtime, log, None, {}, caller), None
    turn.progress = TurnState(queued, log.state.seq, runtime.config.name)
    token = running_turn.set(turn)
    lends_model = any(_is_agent(check) for check in turn.config.check_input)
    seconds = queued.options.limits.max_seconds or turn.config.max_seconds
    try:
        async with asyncio.timeout(seconds) as scope:
            await find_deps(turn)
            if lends_model and not (caller.model or turn.config.model):
                await find_instructions(turn)  # They may name it.
            message = await _checked_message(turn, queued)
    except TimeoutError:
        if scope.expired():
            raise LimitReached(f"The checks took over {seconds} s. Raise max_seconds.") from None
        raise
    except Blocked as error:
        message, blocked = _BLOCKED, error
    finally:
        running_turn.reset(token)
        turn.active = False
    return replace(
        queued,
        message=message,
        checked_for=runtime.config.name,
        changed=message != queued.message,
        blocked=encodable(str(blocked)) if blocked else None,
        spent=tuple(event for event in turn.held if type(event) is Spent),
    ), blocked


async def check_inputs(turn: Turn) -> None:
    """Let the messages that the turn has taken into history, unless a check blocks them."""
    for queued in list(turn.progress.unchecked.values()):
        if queued.blocked is not None:
            raise Blocked(queued.blocked)
        message = queued.message
        if queued.checked_for != turn.config.name:  # A handoff has come between, say.
            message = await _checked_message(turn, queued)
        await turn.record(InputChecked(queued.id, None if message == queued.message else message))


async def _checked_message(turn: Turn, queued: InputQueued) -> Message:
    assert queued.message
    message = queued.message
    for check in turn.config.check_input:
        first = next(iter(_parameters(check)), None)
        whole = first is not None and first.annotation in (Message, "Message")
        verdict = await _ask(turn, check, message if whole else message.text)
        if isinstance(verdict, str):
            others = [part for part in message.parts if type(part) is not Text]
            message = user_message([verdict, *others])
        elif isinstance(verdict, Message):
            message = user_message(verdict)
        elif verdict is not None:
            raise _bad_verdict(check, verdict, "text or a Message")
    return message


async def checked_output(turn: Turn, output: Any) -> Any:
    """The output as its checks leave it. They may raise `Blocked` or `ToolError`."""
    for check in turn.config.check_output:
        verdict = await _ask(turn, check, output)
        wrong = type(output) is str and type(verdict) is not str and not turn.runtime.output
        if verdict is not None and (wrong or (type(verdict) is bool and type(output) is not bool)):
            raise _bad_verdict(check, verdict, "an output")
        output = output if verdict is None else verdict
    return output


async def checked_result(turn: Turn, call: Call, result: Any) -> Any:
    """What a tool has returned, as its checks leave it."""
    for check in turn.config.check_result:
        value = result.value if isinstance(result, ToolReturn) else result
        if type(verdict := await _ask(turn, check, value, call)) is bool and verdict is not value:
            raise _bad_verdict(check, verdict, "a result")
        result = result if verdict is None or verdict is value else verdict
    return result


async def _ask(turn: Turn, check: Any, value: Any, call: Call | None = None) -> Any:
    if _is_agent(check):  # Its output says whether the value may pass.
        if check.output is not bool:
            raise ConfigError(f"The agent {check.name!r} is a check, so give it output=bool.")
        plain = lossless(value, in_order=True)
        text = plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()
        model = None if check.model else turn.model
        if not (await check.run(text.strip() or "(nothing)", model=model)).output:
            raise Blocked(f"The check {check.name!r} has blocked this.")
        return None
    parameters = _parameters(check)[1:]
    takes_context = any(
        it.default is it.empty or it.name in ("ctx", "context", "call") for it in parameters
    )
    return await call_maybe_async(check, value, *[call or turn.context()] * takes_context)


def _is_agent(check: Any) -> bool:
    return hasattr(check, "as_tool")


def _parameters(check: Any) -> Sequence[Parameter]:
    found = () if _is_agent(check) else parameters_of(check).values()
    return [it for it in found if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]


def _bad_verdict(check: Any, verdict: Any, wanted: str) -> ConfigError:
    """`False` would be taken for a replacement, and must not let anything through."""
    return ConfigError(
        f"The check {getattr(check, '__name__', check)} returned a {type(verdict).__name__}. "
        f"Return None to pass, or {wanted} as a replacement. To refuse, raise Blocked."
    )
