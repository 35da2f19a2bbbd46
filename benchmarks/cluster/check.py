"""Run sessions on three workers while breaking things, and count the damage in the ledger."""

import asyncio
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import aclosing, suppress
from itertools import pairwise

from benchmarks.cluster.desk import REFERENCE, Ledger, desk, stubborn_model
from tests.support.server import Server
from treadle import ApprovalClosed, StoreError, TurnEnded, TurnPaused
from treadle.workers import Temporal

ORDERS = ("ship", "ship", "refund", "ship")
FROZEN_SECONDS = 14
PATIENCE = 240
"""Seconds after which a session counts as stuck."""


class Faults:
    """Each strikes a worker that is inside a call, so that there is something to take over."""

    def __init__(self, cluster, workers, ledger):
        self._cluster = cluster
        self._workers = workers
        self._ledger = ledger
        self.struck = []
        """The process and the time of each kill and freeze."""
        self.done = Counter()
        self.no_zombie = asyncio.Event()
        """No frozen worker may yet finish a call."""
        self.no_zombie.set()

    async def inflict(self, seconds, kills):
        async def at(share, fault):
            await asyncio.sleep(share * seconds)
            await fault()
            self.done[fault.__name__] += 1

        plan = [((n + 0.3) / kills * 0.9, self.kill) for n in range(kills)]
        plan += [(0.25, self.freeze), (0.85, self.restart_postgres)]
        await asyncio.gather(*(at(share, fault) for share, fault in plan))

    async def kill(self):
        (await self._victim()).kill()
        self._workers += await self._cluster.workers(1, REFERENCE)

    async def freeze(self):
        worker = await self._victim()
        worker.process.send_signal(signal.SIGSTOP)
        self.no_zombie.clear()
        await asyncio.sleep(FROZEN_SECONDS)
        worker.process.send_signal(signal.SIGCONT)
        await worker.ready()
        await asyncio.sleep(2)
        self._workers.append(worker)
        self.no_zombie.set()

    async def restart_postgres(self):
        await asyncio.to_thread(self._cluster.postgres.stop, crash=True)
        await asyncio.sleep(2)
        await asyncio.to_thread(self._cluster.postgres.start)

    async def _victim(self):
        seen = len(self._ledger.lines())
        async with asyncio.timeout(60):
            while True:
                acting = {line.pid for line in self._ledger.lines()[seen:] if line.what == "effect"}
                seen = len(self._ledger.lines())
                if worker := next((it for it in self._workers if it.pid in acting), None):
                    self._workers.remove(worker)
                    self.struck.append((worker.pid, time.time()))
                    return worker
                await asyncio.sleep(0.02)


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

    async def visit(self, id, delay):
        """Queue three orders, see them through, and give one more. Returns whether all ended."""
        await asyncio.sleep(delay)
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
        """As a person would: a call whose outcome is unknown is first looked up in the books."""
        order = request.arguments["order"]
        unknown = (await session.state()).unknown.values()
        if any(started.arguments["order"] == order for started in unknown):
            self.unknown.add(order)
            await self._faults.no_zombie.wait()
            if any(line.order == order for line in self._ledger.effects()):
                return await session.decide(request.id, False, reason=f"done {order};", go_on=True)
        self.approved.setdefault(order, time.time())
        await session.decide(request.id, True, go_on=True)


def takeovers(lines, struck):
    """For each turn that a struck worker was in, the seconds until a worker entered it again."""
    for pid, at in struck:
        last = {it.session: it.what for it in lines if it.pid == pid and it.at <= at}
        for session in (session for session, what in last.items() if what != "leave"):
            later = (it for it in lines if it.session == session and it.at > at)
            # With none, the worker had logged the turn's end and not yet noted it.
            yield from [it.at - at for it in later if it.what == "enter"][:1]


def damage(effects, customers):
    times, numbers, unapproved = Counter(line.order for line in effects), defaultdict(list), 0
    for line in effects:
        numbers[line.session].append(number := int(line.order.rpartition(".")[2]))
        if ORDERS[number] == "refund":
            unapproved += line.order not in customers.approved
            unapproved += line.at < customers.approved.get(line.order, 0)
    return {
        "lost": len(customers.acknowledged - times.keys()),
        "duplicated": times.total() - len(times),
        "out_of_order": sum(a > b for each in numbers.values() for a, b in pairwise(each)),
        "unapproved": unapproved,
    }


async def check(cluster, options):
    ledger = Ledger(cluster.folder / "ledger")
    with Server(default=stubborn_model) as model:
        cluster.environment |= {
            "DESK_LEDGER": str(cluster.folder / "ledger"),
            "DESK_MODEL": model.url,
            "DESK_STORE": cluster.store,
            "DESK_CARELESS": "yes" if options.careless else "",
        }
        faults = Faults(cluster, await cluster.workers(3, REFERENCE), ledger)
        temporal = Temporal(cluster.temporal.address)
        async with desk(cluster.environment).replace(dispatcher=temporal) as agent:
            customers, began = Customers(agent, ledger, faults), time.monotonic()
            gap = options.seconds / options.sessions
            _, *finished = await asyncio.gather(
                faults.inflict(options.seconds, options.kills),
                *(customers.visit(f"s{n}", n * gap) for n in range(options.sessions)),
            )
    taken = list(takeovers(ledger.lines(), faults.struck))
    broken = damage(ledger.effects(), customers) | {"invalid_history": len(model.refused)}
    figures = {
        "sessions": options.sessions,
        "finished": sum(finished),
        **broken,
        "takeover_s": round(max(taken), 1) if taken else None,
        "takeovers": len(taken),
        "effects": len(ledger.effects()),
        "unknown_outcomes": len(customers.unknown),
        "faults": faults.done,
        "seconds": round(time.monotonic() - began),
    }
    timely = bool(taken) and max(taken) < options.max_takeover
    return figures, all(finished) and not any(broken.values()) and timely
