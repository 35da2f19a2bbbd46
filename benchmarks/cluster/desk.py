"""The check's workload of conversations: a support desk, its model and its customers."""

import asyncio
import math
import os
import re
import sys
import time
from collections import Counter, defaultdict
from contextlib import aclosing, suppress
from itertools import pairwise
from zlib import crc32

from benchmarks.cluster.ledger import Ledger, presence
from tests.support.server import Answer, Call
from treadle import (
    NOT_DONE,
    Agent,
    ApprovalClosed,
    Context,
    Model,
    StoreError,
    TurnEnded,
    TurnPaused,
    tool,
)

ORDERS = ("pay", "ship", "refund", "ship")
PATIENCE = 240
"""Seconds after which a session counts as stuck."""


def agent(environment=os.environ, dispatcher=None):
    """No tool is idempotent, and only `pay` can be reconciled."""
    ledger = Ledger(environment["CHECK_LEDGER"])

    async def effect(order: str, remark: str, context: Context) -> str:
        ledger.write("begin", context.session, order)
        await asyncio.sleep(0.1)
        while ledger.stalled.exists():
            await asyncio.sleep(0.1)
        ledger.write("effect", context.session, order)
        await asyncio.sleep(0.2)
        if crc32(remark.encode()) % 20 == 0:
            raise ConnectionResetError
        return f"done {order};"

    async def look_up(order: str):
        done = any(line.order == order for line in ledger.effects())
        return f"done {order};" if done else NOT_DONE

    careless = bool(environment.get("CHECK_CARELESS"))
    return Agent(
        Model("m", base_url=environment["CHECK_MODEL"]),
        name="desk",
        tools=[
            tool(effect, name="pay", idempotent=careless, reconcile=look_up),
            tool(effect, name="ship", idempotent=careless),
            tool(effect, name="refund", idempotent=careless, approval=True),
        ],
        plugins=[presence(ledger)],
        store=environment.get("CHECK_STORE"),
        dispatcher=dispatcher,
    )


def model(seen):
    """Calls for the first order that it has not heard is done, each time in other words."""
    heard = " ".join(seen.results + seen.user_texts)
    for name, order in re.findall(r"(pay|ship|refund) (\S+);", " ".join(seen.user_texts)):
        if f"done {order};" not in heard:
            remark = f"{order}, wording {len(seen.results)}"
            return Answer(Call(name, {"order": order, "remark": remark}), delay=0.01)
    return Answer("All of your orders are done.", delay=0.01)


class Customers:
    """They never resume a session, so whatever goes on after a fault does so by itself."""

    def __init__(self, agent, ledger, faults):
        self._agent = agent
        self._ledger = ledger
        self._faults = faults
        self.acknowledged = set()
        self.approved = {}
        """When each order was first approved."""
        self.unknown = set()

    async def visit(self, id):
        """Queue three orders, see them through, and give one more. Returns whether all ended."""
        session = self._agent.session(id)
        try:
            async with asyncio.timeout(PATIENCE):
                for number, name in enumerate(ORDERS):
                    order = f"{id}.{number}"
                    await session.send(f"{name} {order};", id=order)
                    self.acknowledged.add(order)
                    if number >= 2 and (await self._see_through(session)).status != "completed":
                        return False
        except (TimeoutError, StoreError) as error:
            print(f"Session {id} did not finish: {error!r}", file=sys.stderr)
            return False
        return True

    async def resend(self, replica, id):
        """Send the first order again, to a replica that runs turns itself."""
        with suppress(StoreError):
            await replica.run(f"{ORDERS[0]} {id}.0;", session=id, id=f"{id}.0")

    def damage(self):
        effects = self._ledger.effects()
        times, numbers, unapproved = Counter(line.order for line in effects), defaultdict(list), 0
        for line in effects:
            numbers[line.session].append(number := int(line.order.rpartition(".")[2]))
            if ORDERS[number] == "refund":
                unapproved += line.at < self.approved.get(line.order, math.inf)
        if twice := [order for order in times if times[order] > 1]:
            print("Duplicated:", *twice, file=sys.stderr)
        return {
            "lost": len(self.acknowledged - times.keys()),
            "duplicated": times.total() - len(times),
            "out_of_order": sum(a > b for each in numbers.values() for a, b in pairwise(each)),
            "unapproved": unapproved,
        }

    async def _see_through(self, session):
        while (result := await self._stopped(session)).status == "waiting":
            for request in result.pending:
                with suppress(ApprovalClosed):
                    await self._decide(session, request)
        return result

    async def _stopped(self, session):
        """`wait` alone would dispatch the session again, and so hide a lost wake-up."""
        if not (state := await session.state()).idle:
            async with aclosing(session.follow(state.seq)) as events:
                async for event in events:
                    if isinstance(event, TurnEnded | TurnPaused) and (await session.state()).idle:
                        break
        return await session.wait()

    async def _decide(self, session, request):
        """As a person would: if the request warns of an earlier call, look in the books first."""
        order = request.arguments["order"]
        if "earlier" in request.reason:
            self.unknown.add(order)
            await self._faults.no_zombie.wait()
            if any(line.order == order for line in self._ledger.effects()):
                return await session.decide(request.id, False, reason=f"done {order};", go_on=True)
        self.approved.setdefault(order, time.time())
        await session.decide(request.id, True, go_on=True)
