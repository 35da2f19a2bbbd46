"""The check's workload of workflows: the desk's four orders, with a timer and a signal between."""

import asyncio
import os
import sys
import time
from contextlib import suppress

from benchmarks.cluster import desk
from benchmarks.cluster.ledger import Ledger, presence
from treadle import NOT_DONE, ApprovalClosed, StoreError, Workflow

model = desk.model


async def fulfil(flow, id: str) -> list[str]:
    done = []
    for number, name in enumerate(desk.ORDERS):
        if number == 2:
            await asyncio.gather(flow.sleep(1), flow.receive("signed"))
        done.append(await flow.call(name, order=f"{id}.{number}", remark=f"{name} for {id}"))
    return done


def agent(environment=os.environ, dispatcher=None):
    return Workflow(
        fulfil,
        tools=desk.agent(environment).tools,
        plugins=[presence(Ledger(environment["CHECK_LEDGER"]))],
        store=environment.get("CHECK_STORE"),
        dispatcher=dispatcher,
    )


class Customers(desk.Customers):
    """They only record their decisions, so the workers must find the runs that can go on."""

    async def visit(self, id):
        session, orders = self._agent.session(id), [f"{id}.{n}" for n in range(len(desk.ORDERS))]
        try:
            async with asyncio.timeout(desk.PATIENCE):
                await session.send(id)
                self.acknowledged.update(orders)
                while not ((state := await session.state()).turns and state.turns[-1].ended):
                    for request in list(state.turn.waits) if state.turn else ():
                        await self._attend(session, request)
                    await asyncio.sleep(1)
                return (await session.result()).output == [f"done {order};" for order in orders]
        except (TimeoutError, StoreError) as error:
            print(f"Run {id} did not finish: {error!r}", file=sys.stderr)
            return False

    async def resend(self, replica, id):
        with suppress(StoreError):
            await replica.run(id, session=id)

    async def _attend(self, session, request):
        if request.kind == "signal":
            await session.signal("signed", id="once")
        elif request.kind == "approval":
            self.approved.setdefault(request.arguments["order"], time.time())
            with suppress(ApprovalClosed):
                await session.decide(request.id, True)
        elif request.kind == "outcome":
            await self._faults.no_zombie.wait()
            if call := (await session.state()).unknown.get(request.call_id):
                self.unknown.add(order := call.arguments["order"])
                is_done = any(line.order == order for line in self._ledger.effects())
                await session.resolve(request.call_id, f"done {order};" if is_done else NOT_DONE)
