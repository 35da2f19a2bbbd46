"""What a session has used, in words."""

from collections.abc import Sequence

from treadle.sessions import SessionState
from treadle.types.usage import Charge, Usage, total_cost


def charges_of(state: SessionState) -> list[Charge]:
    replies = [it.reply.charge(it.at) for turn in state.turns for it in turn.replies]
    return replies + [it.charge for turn in state.turns for it in turn.spent]


def spending(charges: Sequence[Charge]) -> str:
    """Tokens and cost, or nothing if the model reported none. The first price is slow to find."""
    usage = sum((charge.usage for charge in charges), Usage())
    if not usage.total_tokens:
        return ""
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    cost = total_cost(charges)
    price = "" if cost is None else f" · ${cost:.{4 if cost < 1 else 2}f}"
    return f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out{price}"
