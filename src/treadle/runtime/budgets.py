"""Spending limits that hold across runs and processes."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

from treadle.errors import ConfigError, LimitReached
from treadle.models import Request
from treadle.sessions import Store
from treadle.sessions.effects import open_record
from treadle.types import PluginEvent, Principal, Reply, SessionId

_PERIODS = {
    "hour": "%Y-%m-%d %H",
    "day": "%Y-%m-%d",
    "week": "%G-%V",
    "month": "%Y-%m",
    "year": "%Y",
}
_MAX_CACHED = 10_000


@dataclass(frozen=True, slots=True)
class Budget:
    """The most that each principal, or each `key(principal)`, may spend in a period of UTC."""

    usd: float
    per: Literal["hour", "day", "week", "month", "year"] = "month"
    key: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if self.per not in _PERIODS or not (isinstance(self.usd, int | float) and self.usd >= 0):
            raise ConfigError(f"A budget is 0 or more `usd`, `per` {' or '.join(_PERIODS)}.")


@dataclass(slots=True)
class _Account:
    """A record with an event for each request, and the sum of those that have been read."""

    id: SessionId
    last_id: str = ""
    seq: int = 0
    usd: float = 0.0


_accounts: WeakKeyDictionary[Store, dict[object, _Account]] = WeakKeyDictionary()


async def within_budgets(
    budgets: list[tuple[Budget, Store, Principal | None]],
    send: Callable[[Request], Awaitable[Reply]],
    request: Request,
) -> Reply:
    """Make a request unless a budget is used up, and charge it to each."""
    accounts = {}
    for budget, store, principal in budgets:
        account = await _account(budget, store, principal)
        if account.usd >= budget.usd:
            raise LimitReached(f"The budget of ${budget.usd:g} for this {budget.per} is used up.")
        accounts[store, account.id] = account
    reply = await send(request)
    if (cost := reply.charge(time.time()).cost) is None:
        raise LimitReached(
            f"The cost of a request to {reply.model_id!r} is unknown, so its budget cannot be "
            "kept. Give that model `pricing`, and check that it reports its usage."
        )
    for (store, _), account in accounts.items():
        await store.append(account.id, [PluginEvent("spent", cost)], after=account.seq)
    return reply


async def _account(budget: Budget, store: Store, principal: Principal | None) -> _Account:
    owner = principal.id if principal and not budget.key else None
    key = str(budget.key(principal)) if budget.key and principal else None
    name = (budget.per, time.strftime(_PERIODS[budget.per], time.gmtime()), key, owner)
    known = _accounts.setdefault(store, {})
    account = known.get(name)
    # Its last event is read again, since `erase` may have removed the record.
    last = await store.read(account.id, account.seq - 1) if account else []
    if not (account and last and last[0].id == account.last_id):
        if len(known) >= _MAX_CACHED:
            known.clear()
        account = known[name] = _Account((await open_record(store, "budget", name, owner=owner)).id)
        last = await store.read(account.id)
    for event in last:
        if event.seq > account.seq:
            account.seq, account.last_id = event.seq, event.id
            account.usd += event.data if type(event) is PluginEvent else 0
    return account
