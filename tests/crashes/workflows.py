"""Workflows with parallel steps, an agent, signals, timers, approvals and a question.

Nobody resumes a run. What a kill or a decision leaves is carried on by `wake`, in any process.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from itertools import count
from uuid import uuid4

from tests.crashes.rounds import BadGateway
from tests.support.server import Answer, Call
from treadle import (
    NOT_DONE,
    Agent,
    ApprovalClosed,
    ConfigError,
    Context,
    Model,
    ToolError,
    Workflow,
    tool,
)

PROCESSES = 3
MISTAKES = {
    "idempotent": "declare a tool idempotent that is not",
    "no-approval": "leave approval out",
    "resend": "send a signal again under a new id",
    "uuid": "make an argument from uuid4()",
}
PARTS = ("left", "right", "notice", "agent", "refund", "nested", "last")
SIGNALS = ("first", "second")


def model(seen):
    """Tries again until it has heard "done"."""
    order = seen.user_texts[0]
    if f"done {order}" in " ".join(seen.results + seen.user_texts):
        return Answer(f"done {order}", delay=0.0002)
    return Answer(Call("ship", {"order": order}), delay=0.0002)


def make_workflow(round, dice):
    async def effect(order: str, nonce: str = "") -> str:
        await asyncio.sleep(0.005)
        round.note("effects", order)
        await asyncio.sleep(0.005)
        if dice.random() < 0.1:
            round.note("failed", order)
            raise BadGateway
        return f"done {order}"

    @tool(idempotent=True)
    def notify(order: str, context: Context) -> str:
        if (line := f"{order} {context.idempotency_key}") not in round.notes("effects"):
            round.note("effects", line)
        if dice.random() < 0.25:
            raise BadGateway
        return f"done {order}"

    ship = tool(effect, name="ship", idempotent=round.careless == "idempotent")
    refund = tool(effect, name="refund", approval=round.careless != "no-approval")
    clerk = Agent(Model("m", base_url=round.url), name="clerk", tools=[ship])
    patience = 30

    async def payment(flow, run: str) -> list[str]:
        heard = [await flow.receive("paid", str) for _ in SIGNALS]
        return [await flow.retry(patience, 0).call(notify, f"{run}.nested"), *heard]

    inner = Workflow(payment)

    async def fulfil(flow, run: str) -> list[str]:
        async def later():
            await flow.sleep(0.03)
            return await flow.call(refund, f"{run}.refund")

        async def delegated():
            return (await flow.run(clerk, f"{run}.agent")).output

        *done, paid = await asyncio.gather(
            flow.call(ship, f"{run}.left", uuid4().hex if round.careless == "uuid" else ""),
            flow.call(ship, f"{run}.right"),
            flow.retry(patience, 0).call(notify, f"{run}.notice"),
            delegated(),
            later(),
            flow.run(inner, run),
        )
        last = await flow.ask("Which part is last?")
        return [*done, paid.output[0], await flow.call(ship, f"{run}.{last}"), *paid.output[1:]]

    return Workflow(fulfil, store=round.store), clerk


def done_orders(round):
    return [line.split()[0] for line in round.notes("effects")]


async def operate(round, session):
    """An operator answers, approves, and looks each unknown outcome up in the books."""
    state = await session.state()
    unknown = dict(state.unknown)
    for request in list(state.turn.waits) if state.turn else ():
        with suppress(ApprovalClosed, ConfigError):  # Another process has been quicker.
            if request.replaces:
                round.note("stopped", request.id)
                await session.decide(request.id, False, keep=True)
            elif request.kind == "question":
                await session.decide(request.id, True, answer="last")
            elif request.kind == "outcome" and (call := unknown.get(request.call_id)):
                is_done = (order := call.arguments["order"]) in done_orders(round)
                await session.resolve(request.call_id, f"done {order}" if is_done else NOT_DONE)
                round.note("resolved", order)
            elif request.kind == "approval":
                order = request.arguments["order"]
                if "earlier" in request.reason and order in done_orders(round):
                    await session.decide(request.id, False, reason=f"done {order}")
                else:
                    round.note("approved", order)
                    await session.decide(request.id, True)


async def send_signals(round, session, resend):
    for word in SIGNALS:
        for _ in range(resend + (f"{session.id} {word}" not in round.notes("signalled"))):
            with suppress(ToolError):  # A run that has failed is counted at the end.
                await session.signal("paid", word, id=None if round.careless == "resend" else word)
            round.note("signalled", f"{session.id} {word}")


async def live(round, seed, ready):
    dice = random.Random(seed)
    workflow, clerk = make_workflow(round, dice)

    async def start():
        for number in count():
            round.note("begun", run := f"r{seed}-{number}")
            with suppress(ToolError):
                await workflow.run(run, session=run)
            round.note("acknowledged", run)
            await asyncio.sleep(0.25)

    async def attend():
        while True:
            await asyncio.sleep(dice.random() / 30)
            if runs := round.notes("acknowledged"):
                session = workflow.session(dice.choice(runs))
                await operate(round, session)
                if dice.random() < 0.3:
                    await send_signals(round, session, resend=True)

    async def wake():
        while True:
            for run in (await workflow.wake()).carried_on:
                round.note("woken", run)
            await asyncio.sleep(0.03)

    await workflow.start()
    await clerk.start()
    ready()
    await asyncio.gather(start(), attend(), wake())


async def inspect(round, server):
    figures = Counter()
    workflow, clerk = make_workflow(round, random.Random(round.folder.name))
    async with workflow, clerk:
        sessions = [workflow.session(run) for run in round.notes("begun")]
        sessions = [it for it in sessions if (await it.state()).inputs]
        figures["lost"] += len({*round.notes("acknowledged")} - {it.id for it in sessions})
        figures["woken"] += len((await workflow.wake()).carried_on) + len(round.notes("woken"))
        for session in sessions:
            await send_signals(round, session, resend=False)
        for _ in range(200):
            await workflow.wake()
            if not (waiting := [it for it in sessions if (await it.state()).turn]):
                break
            for session in waiting:
                await operate(round, session)
            await asyncio.sleep(0.01)
        effects = done_orders(round)
        for session in sessions:
            result, orders = await session.result(), [f"{session.id}.{part}" for part in PARTS]
            figures["runs"] += 1
            figures["stuck"] += result.status != "completed"
            figures["lost"] += len({*orders} - {*effects})
            figures["lost"] += result.output != [*(f"done {it}" for it in orders), *SIGNALS]
    refunds = {order for order in effects if order.endswith(".refund")}
    figures["unapproved"] += len(refunds.difference(round.notes("approved")))
    figures["effects"] += len(effects)
    figures["repeated"] += len(effects) - len(set(effects))
    figures["stopped"] += len(set(round.notes("stopped")))
    figures["failed_after_effect"] += len(round.notes("failed"))
    figures["resolved"] += len(round.notes("resolved"))
    return figures
