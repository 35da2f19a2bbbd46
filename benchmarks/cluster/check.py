"""Run sessions on three workers while breaking things, and count the damage in the ledger.

A workload is a module with these names:

    agent(environment, dispatcher)      what workers run; it notes its calls in the ledger
    model(seen)                         the model server's answer to a request
    Customers(agent, ledger, faults)    with `visit(id)`, `resend(replica, id)`, `damage()`,
                                        and the orders whose outcome was `unknown`
"""

import asyncio
import os
import time
from functools import partial

from benchmarks.cluster import desk, orders
from benchmarks.cluster.faults import Faults
from benchmarks.cluster.ledger import Ledger
from tests.support.server import Server
from treadle.workers import Temporal

WORKLOADS = {"desk": desk, "workflows": orders}


def takeovers(lines, struck):
    """For each turn that a struck worker was in, the seconds until a worker entered it again."""
    for pid, at in struck:
        last = {it.session: it.what for it in lines if it.pid == pid and it.at <= at}
        for session in (session for session, what in last.items() if what != "leave"):
            later = (it for it in lines if it.session == session and it.at > at)
            # With none, the worker had logged the turn's end and not yet noted it.
            yield from [it.at - at for it in later if it.what == "enter"][:1]


async def two_waves(customers, faults, replica, options):
    """The last tenth of the sessions meet the outage, which would blur the times of takeovers."""

    async def visit(id, delay):
        await asyncio.sleep(delay)
        return await customers.visit(id)

    late = [f"late{n}" for n in range(max(options.sessions // 10, 1))]
    early = [f"s{n}" for n in range(options.sessions - len(late))]
    _, *first = await asyncio.gather(
        faults.inflict(options.seconds, options.kills),
        *(visit(id, n * options.seconds / len(early)) for n, id in enumerate(early)),
    )
    _, *second = await asyncio.gather(
        faults.outage(late, partial(customers.resend, replica)), *map(customers.visit, late)
    )
    return first + second


def taken_in_mid_call(lines):
    """The sessions that this process entered while a worker had yet to have their first effect."""
    first_effects = {it.session: it.at for it in reversed(lines) if it.what == "effect"}
    entered = (it for it in lines if it.what == "enter" and it.pid == os.getpid())
    return {it.session for it in entered if it.at < first_effects.get(it.session, 0)}


async def check(cluster, options):
    workload, ledger = WORKLOADS[options.workload], Ledger(cluster.folder / "ledger")
    reference = f"{workload.__name__}:agent"
    with Server(default=workload.model) as model:
        cluster.environment |= {
            "CHECK_LEDGER": str(cluster.folder / "ledger"),
            "CHECK_MODEL": model.url,
            "CHECK_STORE": cluster.store,
            "CHECK_CARELESS": "yes" if options.careless else "",
        }
        faults = Faults(cluster, await cluster.workers(3, reference), reference, ledger)
        async with (
            workload.agent(cluster.environment, Temporal(cluster.temporal.address)) as agent,
            workload.agent(cluster.environment) as replica,
        ):
            customers, began = workload.Customers(agent, ledger, faults), time.monotonic()
            finished = await two_waves(customers, faults, replica, options)
    taken = list(takeovers(ledger.lines(), faults.struck))
    broken = customers.damage() | {"invalid_history": len(model.refused)}
    figures = {
        "sessions": options.sessions,
        "finished": sum(finished),
        **broken,
        "takeover_s": round(max(taken), 1) if taken else None,
        "takeovers": len(taken),
        "takeovers_in_outage": len(taken_in_mid_call(ledger.lines())),
        "effects": len(ledger.effects()),
        "unknown_outcomes": len(customers.unknown),
        "faults": faults.done,
        "seconds": round(time.monotonic() - began),
    }
    timely = bool(taken) and max(taken) < options.max_takeover
    return figures, all(finished) and not any(broken.values()) and timely
