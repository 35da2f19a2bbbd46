"""What stops a turn that would otherwise go on and on."""

import asyncio
from collections.abc import Collection

from msgspec.structs import asdict

from treadle.errors import LimitReached
from treadle.runtime.turn.turn import Turn
from treadle.sessions.state import CallState
from treadle.types import Reminded, Spent
from treadle.types.settings import Limits

_MAX_HANDOFFS = 10


class Allowance:
    """What a turn may still use. It is checked between steps, so each call gets its result."""

    def __init__(self, turn: Turn, since: float | None = None) -> None:
        """Its time counts from `since` on the loop's clock, or else from now."""
        self._progress = turn.progress
        given = asdict(turn.progress.input.options.limits).items()
        chosen = {name: getattr(turn.config, name) if it is None else it for name, it in given}
        self._limits = limits = Limits(**chosen)
        self.max_steps = limits.max_steps
        self._turn, payers = turn, turn.payers
        self._parent = Allowance(payers[1]) if len(payers) > 1 else None
        self._now = asyncio.get_running_loop().time
        self.deadline = (
            None if limits.max_seconds is None else (since or self._now()) + limits.max_seconds
        )
        self._cost, self._priced_replies, self._priced_spent = 0.0, 0, 0

    def check(self) -> None:
        """A sub-agent has only what the turns above it have left."""
        progress, limits = self._progress, self._limits
        steps, tokens, unlogged = progress.steps, progress.tokens, 0.0
        for event in self._turn.held[:]:
            if type(event) is Spent:
                steps, tokens = steps + event.step, tokens + event.charge.usage.total_tokens
                unlogged += (event.charge.cost or 0) if limits.max_cost is not None else 0
        if limits.max_steps is not None and steps >= limits.max_steps:
            raise _used_up(f"{steps} steps", "max_steps")
        if limits.max_total_tokens is not None and tokens >= limits.max_total_tokens:
            raise _used_up(f"{tokens} tokens", "max_total_tokens")
        if limits.max_cost is not None and (cost := self._spent() + unlogged) >= limits.max_cost:
            raise _used_up(f"${cost:.4f}", "max_cost")
        if progress.handoffs > _MAX_HANDOFFS:
            raise LimitReached(
                f"The conversation has been handed off {progress.handoffs} times in one turn. "
                "Tell each agent more plainly what is its to answer."
            )
        if self.deadline is not None and self._now() >= self.deadline:
            raise self.out_of_time()
        if self._parent and self._parent._turn.active:
            self._parent.check()

    def out_of_time(self) -> LimitReached:
        return _used_up(f"{self._limits.max_seconds} seconds", "max_seconds")

    def _spent(self) -> float:
        replies, spent = self._progress.replies, self._progress.spent
        start = self._progress.counted_from
        charges = [
            it.reply.charge(it.at) for it in replies[self._priced_replies :] if it.seq > start
        ]
        charges += [it.charge for it in spent[self._priced_spent :] if it.seq > start]
        for charge in charges:
            if (cost := charge.cost) is None:
                raise LimitReached(
                    f"The cost of a request to {charge.model_id!r} is unknown, so max_cost cannot "
                    "be kept. Give that model `pricing`, and check that it reports its usage."
                )
            self._cost += cost
        self._priced_replies, self._priced_spent = len(replies), len(spent)
        return self._cost


def _used_up(amount: str, setting: str) -> LimitReached:
    return LimitReached(f"The turn has used {amount} and is not done. Raise {setting} to go on.")


class Watchdog:
    """Notices a model that keeps making mistakes, or goes round in circles."""

    _REMIND_AT, _STOP_AT = 2, 5

    def __init__(self, max_corrections: int) -> None:
        self._max_corrections = max_corrections
        self._mistakes = 0
        self._repeats = 0
        self._recent: tuple[object, ...] = ()

    def review(self, calls: Collection[CallState]) -> Reminded | None:
        """Judge a step, once all its calls have finished."""
        step, wrong = [], True
        for call in calls:
            assert call.finished
            result = call.finished
            wrong = wrong and result.outcome == "invalid"
            step.append((result.name, call.call.arguments, result.full_text or result.content))
        self._mistakes = self._mistakes + 1 if wrong else 0
        if self._mistakes > self._max_corrections:
            raise LimitReached(
                f"The model's calls were invalid {self._mistakes} times in a row. It was last "
                f"told: {result.text} Describe the tools better, or raise max_corrections."
            )
        self._repeats = self._repeats + 1 if step in self._recent else 0
        self._recent = (step, *self._recent[:3])
        if self._repeats >= self._STOP_AT:
            raise LimitReached(
                f"The model keeps calling {result.name} with the same arguments and the same "
                "result. If the tool polls, let it wait, or report progress or the time."
            )
        if self._repeats == self._REMIND_AT:
            return Reminded(
                "You are repeating calls and getting the same results. Try something else, or "
                "answer with what you have.",
                "repeat",
            )
        return None
