"""The pipeline's checks, in order. Each refuses with a text that the model can act on."""

import math
from dataclasses import dataclass
from functools import partial

from treadle.concurrency.tasks import runs_here
from treadle.errors import ConfigError, Forbidden, ToolError, unknown_name
from treadle.runtime.host import logger, resolved
from treadle.runtime.turn import Turn
from treadle.sessions.effects import EffectRecord
from treadle.sessions.state import CallState
from treadle.tools import Context, Tool
from treadle.tools.base import Arguments
from treadle.types import ApprovalAsked, OutputDelta
from treadle.types.data import encodable
from treadle.types.events import Outcome


class Refusal(Exception):
    def __init__(self, outcome: Outcome, text: str) -> None:
        super().__init__(text)
        self.outcome: Outcome = outcome


@dataclass(slots=True)
class Job:
    """A call whose arguments are valid."""

    call: CallState
    tool: Tool
    arguments: Arguments
    plain: Arguments
    context: Context
    effect: str = ""
    """The digest of what its tool's `once_per` names."""
    ask: ApprovalAsked | None = None


def find(turn: Turn, call: CallState) -> Tool:
    if tool := turn.find(call.call.name):
        return tool
    parse(call)  # A call that broke off may lack even its name, and that is what to report.
    offered = [tool.name for tool in turn.offered_tools()]
    raise Refusal("invalid", unknown_name("tool", call.call.name[:200], offered))


def scope(turn: Turn, tool: Tool) -> None:
    if not turn.may_use(tool):
        raise Refusal("denied", f"You are not allowed to use {tool.name}.")


def parse(call: CallState) -> Arguments:
    if call.call.cut_off:
        raise Refusal(
            "invalid",
            "This call was cut off before its arguments ended, so it was not run. "
            "Make it again, shorter or in several parts.",
        )
    if call.call.arguments is None:
        raise Refusal("invalid", "The arguments of this call could not be read, so it was not run.")
    return call.call.arguments


def validate(turn: Turn, call: CallState, tool: Tool, raw: Arguments) -> Job:
    try:
        arguments = tool.validate(raw)
        plain = tool.plain(arguments)
    except ToolError as error:
        raise Refusal("invalid", str(error)) from None
    except ConfigError:
        raise  # The tool itself is unusable, which no other arguments would mend.
    except Exception as error:  # A user's own validator.
        logger.exception("Validating the arguments of %s failed", tool.name)
        raise Refusal("invalid", f"The arguments caused a {type(error).__name__}.") from None
    return Job(call, tool, arguments, plain, call_context(turn, call))


async def policy(turn: Turn, job: Job) -> None:
    for above in turn.lineage:
        for judge in above.hooks.policy:
            try:
                verdict = await resolved(judge(turn.principal, job.tool, job.arguments))
            except (Forbidden, ToolError) as error:
                verdict = str(error)
            except Exception:
                logger.exception("The policy %r failed, so it denies %s", judge, job.tool.name)
                verdict = False
            if verdict is not True:
                why = f": {verdict}" if isinstance(verdict, str) and verdict else "."
                raise Refusal("denied", f"A policy denies this call{why}")


async def effect(job: Job) -> str:
    try:
        name = await job.tool.effect_name(job.arguments, job.context)
    except Exception:
        logger.exception("The once_per function of %s failed, so its call is denied", job.tool.name)
        raise Refusal("denied", "It cannot be told whether this call is a repeat.") from None
    return EffectRecord.digest(job.tool.name, name)


async def rate_limit(turn: Turn, job: Job) -> None:
    if job.call.requests or job.call.started:
        return  # It was counted on its first way through.
    for above in turn.lineage:
        for limit in above.config.rate_limits:
            if not limit.covers(job.tool):
                continue
            who = turn.principal and turn.principal.id
            key = repr((above.config.name, who, limit.scope, limit.calls, float(limit.seconds)))
            counters = above.runtime.store or turn.lineage[-1].runtime.counters
            if wait := await counters.take(key, limit.calls, limit.seconds):
                raise Refusal("rate_limited", f"Rate limit reached. Wait {math.ceil(wait)} s.")


def call_context(turn: Turn, call: CallState) -> Context:
    return Context(
        principal=turn.principal,
        deps=turn.deps,
        session=turn.log.id,
        call_id=call.id,
        idempotency_key=call.started.idempotency_key if call.started else call.id,
        on_output=partial(_show, turn, call),
        turn=turn,
    )


def _show(turn: Turn, call: CallState, text: str) -> None:
    if call.finished or turn.loop.is_closed():  # A thread can outlive its call.
        return
    if runs_here(turn.loop):
        turn.emit(OutputDelta(call.id, encodable(text)))
    else:
        turn.loop.call_soon_threadsafe(_show, turn, call, text)
