"""The checks that a message passes on its way to the model, and an answer on its way out."""

from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import msgspec

from treadle.errors import Blocked, ConfigError
from treadle.prompts.messages import user_message
from treadle.runtime.turn.turn import Turn
from treadle.tools.calling import call_maybe_async
from treadle.tools.lossless import lossless
from treadle.tools.signature import parameters_of
from treadle.types import InputChecked, Message, Text


async def check_inputs(turn: Turn) -> None:
    """Let the messages that the turn has taken into history, as its checks leave them."""
    for queued in list(turn.progress.unchecked.values()):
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
        await turn.record(InputChecked(queued.id, None if message is queued.message else message))


async def checked_output(turn: Turn, output: Any) -> Any:
    """The output as its checks leave it. They may raise `Blocked` or `ToolError`."""
    for check in turn.config.check_output:
        verdict = await _ask(turn, check, output)
        wrong = type(output) is str and type(verdict) is not str and not turn.runtime.output
        if verdict is not None and (wrong or (type(verdict) is bool and type(output) is not bool)):
            raise _bad_verdict(check, verdict, "an output")
        output = output if verdict is None else verdict
    return output


async def _ask(turn: Turn, check: Any, value: Any) -> Any:
    if hasattr(check, "as_tool"):  # An agent, whose output says whether the value may pass.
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
        it.default is it.empty or it.name in ("ctx", "context") for it in parameters
    )
    return await call_maybe_async(check, value, *[turn.context()] * takes_context)


def _parameters(check: Any) -> Sequence[Parameter]:
    found = () if hasattr(check, "as_tool") else parameters_of(check).values()
    return [it for it in found if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]


def _bad_verdict(check: Any, verdict: Any, wanted: str) -> ConfigError:
    """`False` would be taken for a replacement, and must not let anything through."""
    return ConfigError(
        f"The check {getattr(check, '__name__', check)} returned a {type(verdict).__name__}. "
        f"Return None to pass, or {wanted} as a replacement. To refuse, raise Blocked."
    )
