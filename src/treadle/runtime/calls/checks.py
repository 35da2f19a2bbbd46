"""The pipeline's checks, in order. Each refuses with a text that the model can act on."""

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from treadle.concurrency.callbacks import resolved
from treadle.concurrency.tasks import runs_here
from treadle.errors import ConfigError, Forbidden, ToolError, logger, unknown_name
from treadle.runtime.turn.turn import Turn
from treadle.sessions.effects import FORKED, EffectRecord
from treadle.sessions.state import CallState
from treadle.tools import Context, Tool
from treadle.tools.base import Arguments
from treadle.types import CallFinished, CallId, Event, OutputDelta
from treadle.types.data import encodable
from treadle.types.events import Outcome

MCP_PREFIX = "mcp-"
"""Begins the id of a session that holds an outside caller's calls, and no conversation."""


class Refusal(Exception):
    def __init__(self, outcome: Outcome, text: str) -> None:
        super().__init__(text)
        self.outcome: Outcome = outcome


class StepTerms(NamedTuple):
    """What a workflow adds to a call of its own."""

    encode: Callable[[Any], tuple[str, str] | None] | None = None
    """Gives `CallFinished.value`."""
    hold: bool = False
    """A result may wait for the next append."""
    reason: str = ""
    """Why it needs approval, whatever its tool says."""
    replaces: dict[str, Any] | None = None


NO_TERMS = StepTerms()


class Job:
    """One call on its way through the pipeline, in this process."""

    arguments: Arguments
    """Typed, once `validate` has passed."""
    plain: Arguments
    """The same as plain JSON, which is the call's identity."""

    def __init__(
        self, turn: Turn, call: CallState, tool: Tool | None, terms: StepTerms = NO_TERMS
    ) -> None:
        self.terms = terms
        self.held: CallFinished | None = None
        """Its result, while that waits for the next append."""
        self.turn = turn
        self.call = call
        self.tool = tool
        self.effect = call.started.effect if call.started else ""
        """The digest of what its tool's `once_per` names."""
        listeners = [it for above in turn.lineage for it in above.runtime.hooks.on_audit]
        self.auditors = listeners and list(dict.fromkeys(listeners))
        self.context: Context = Context(
            principal=turn.principal,
            deps=turn.deps,
            session=turn.log.id,
            call_id=call.id,
            idempotency_key=call.started.idempotency_key if call.started else call.id,
            on_output=partial(_show, turn, call.id, asyncio.get_running_loop()),
            turn=turn,
        )

    @property
    def redact(self) -> Sequence[str] | None:
        """The fields of its arguments to hide, or `None` if that is not known."""
        source = self.tool or self.call.asked
        return source.redact if source else None

    async def record(self, *events: Event, durable: bool = False) -> None:
        """Log events of this call. A `CallAsked` goes with the first, which saves an append."""
        asked = self.call.asked
        if not asked or asked.seq:
            await self.turn.record(*events, durable=durable)
            return
        await self.turn.record(asked, *events, durable=durable)
        self.call = self.turn.progress.keyed[asked.key]


def _show(turn: Turn, call_id: CallId, loop: asyncio.AbstractEventLoop, text: str) -> None:
    if call_id not in turn.progress.open or loop.is_closed():  # A thread can outlive its call.
        return
    if runs_here(loop):
        turn.emit(OutputDelta(call_id, encodable(text)))
    else:
        loop.call_soon_threadsafe(_show, turn, call_id, loop, text)


def find(job: Job) -> Tool:
    if job.tool:
        return job.tool
    parse(job)  # A call that broke off may lack even its name, and that is what to report.
    offered = [tool.name for tool in job.turn.prefix.offered_tools(job.turn.state)]
    raise Refusal("invalid", unknown_name("tool", job.call.call.name[:200], offered))


def scope(job: Job, tool: Tool) -> None:
    if not job.turn.may_use(tool):
        raise Refusal("denied", f"You are not allowed to use {tool.name}.")


def parse(job: Job) -> Arguments:
    written = job.call.call
    if written.cut_off:
        raise Refusal(
            "invalid",
            "This call was cut off before its arguments ended, so it was not run. "
            "Make it again, shorter or in several parts.",
        )
    if written.arguments is None:
        raise Refusal("invalid", "The arguments of this call could not be read, so it was not run.")
    return written.arguments


def validate(job: Job, tool: Tool) -> None:
    sent = parse(job)
    try:
        job.arguments = tool.validate(sent)
        job.plain = tool.plain(job.arguments)
    except ToolError as error:
        raise Refusal("invalid", str(error)) from None
    except ConfigError:
        raise  # The tool itself is unusable, which no other arguments would mend.
    except Exception as error:  # A user's own validator.
        logger.exception("Validating the arguments of %s failed", tool.name)
        raise Refusal("invalid", f"The arguments caused a {type(error).__name__}.") from None


async def policy(job: Job, tool: Tool) -> None:
    for above in job.turn.lineage:
        for judge in above.runtime.hooks.policy:
            try:
                verdict = await resolved(judge(job.turn.principal, tool, job.arguments))
            except (Forbidden, ToolError) as error:
                verdict = str(error)
            except Exception:
                logger.exception("The policy %r failed, so it denies %s", judge, tool.name)
                verdict = False
            if verdict is not True:
                why = f": {verdict}" if isinstance(verdict, str) and verdict else "."
                raise Refusal("denied", f"A policy denies this call{why}")


async def wants_approval(job: Job, tool: Tool) -> str:
    """Why the tool wants this call approved, or nothing."""
    try:
        needed = await tool.needs_approval(job.arguments, job.context)
    except Exception:
        logger.exception("The approval test of %s failed, so a person is asked", tool.name)
        needed = True
    return f"{tool.name} needs approval." if needed else ""


async def name_effect(job: Job, tool: Tool) -> None:
    try:
        name = await tool.effect_name(job.arguments, job.context)
    except Exception:
        logger.exception("The once_per function of %s failed, so its call is denied", tool.name)
        raise Refusal("denied", "It cannot be told whether this call is a repeat.") from None
    job.effect = EffectRecord.digest(tool.name, name)


def may_repeat(turn: Turn) -> bool:
    """Whether any guard could bear on the turn's calls."""
    has_guards = turn.state.guards or turn.state.settled
    return bool(has_guards or turn.caller.parent or turn.sub_agents) or has_relatives(turn)


def has_relatives(turn: Turn) -> bool:
    """Whether its session is a fork, may have one, or holds one of an MCP client's calls."""
    state = turn.state
    is_fork = bool(state.started and state.started.forked_from)
    may_have_one = state.has_format_1 or FORKED in state.plugin_data
    return is_fork or may_have_one or turn.session.startswith(MCP_PREFIX)


async def rate_limit(job: Job, tool: Tool) -> None:
    if job.call.approvals or job.call.started:
        return  # It was counted on its first way through.
    runtimes = [it for turn in job.turn.lineage for it in (turn.runtime, turn.runtime.lead) if it]
    for above in runtimes:
        for limit in above.config.rate_limits:
            if not limit.covers(tool):
                continue
            who = job.turn.principal and job.turn.principal.id
            key = repr((above.config.name, who, limit.scope, limit.calls, float(limit.seconds)))
            counters = above.store or job.turn.shared_store
            if wait := await counters.take(key, limit.calls, limit.seconds):
                raise Refusal("rate_limited", f"Rate limit reached. Wait {math.ceil(wait)} s.")
