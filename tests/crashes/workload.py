"""An app with side effects, approvals and steering, and a model that does its worst with it."""

import asyncio
import random
import re
from contextlib import suppress
from itertools import count

from tests.support.server import PROTOCOLS, Answer, Call, Think
from treadle import Agent, ApprovalClosed, Context, Model, tool

TOOLS = ("ship", "refund", "notify")


def note(folder, ledger, line):
    with open(folder / ledger, "a") as file:
        file.write(f"{line}\n")


def notes(folder, ledger):
    return (folder / ledger).read_text().split() if (folder / ledger).exists() else []


def stubborn_model(seen):
    """Does each order that it was given, and tries again whenever it has not heard "done"."""
    orders = re.findall(r"(ship|refund|notify) (o\d+-\d+)", " ".join(seen.user_texts))
    heard = " ".join(seen.results)
    since_user = [kind for kind, _ in seen.turns[::-1]].index("user")
    calls = [
        Call(name, {"order": order}) for name, order in orders[-3:] if f"done {order};" not in heard
    ]
    if calls and since_user < 6:
        return Answer([Think("Working."), *calls], delay=0.0002)
    return Answer("That is all for now.", delay=0.0002)


def make_agent(url, store, folder, protocol, careless=False):
    async def effect(order: str) -> str:
        await asyncio.sleep(0.005)
        note(folder, "effects", order)
        await asyncio.sleep(0.005)
        return f"done {order};"

    def notify(order: str, context: Context) -> str:
        if context.idempotency_key not in (key.partition(":")[0] for key in notes(folder, "keyed")):
            note(folder, "keyed", f"{context.idempotency_key}:{order}")
        return f"done {order};"

    tools = [
        tool(effect, name="ship", idempotent=careless),
        tool(effect, name="refund", approval=True),
        tool(notify, idempotent=True),
    ]
    return Agent(Model("m", base_url=url, protocol=protocol), tools=tools, store=store)


async def decide(session, folder, dice):
    """A manager approves most requests, but never a call that may already have run."""
    for request in await session.pending():
        with suppress(ApprovalClosed):
            if "interrupted" in request.reason or dice.random() < 0.2:
                await session.reject(request.id, "No.")
            else:
                note(folder, "approved", request.arguments["order"])
                await session.approve(request.id)


def live(url, store, folder, sessions, seed, careless, ready):
    """Use the sessions at random, from two tasks each, until this process is killed."""
    dice, numbers = random.Random(seed), count()

    async def use(session):
        for _ in range(1000):
            how = dice.choice(["run", "send", "steer", "steer", "resume", "decide", "decide"])
            if how == "resume":
                await session.resume()
            elif how == "decide":
                await decide(session, folder, dice)
            else:
                order = f"o{seed}-{next(numbers)}"
                await getattr(session, how)(f"{dice.choice(TOOLS)} {order};")
                note(folder, f"acknowledged-{session.id}", order)
            await asyncio.sleep(dice.random() / 50)

    async def main():
        agent = make_agent(url, store, folder, dice.choice(list(PROTOCOLS)), careless)
        await agent.run("Warm up.", session=f"warm-{seed}")
        ready.send(None)
        await asyncio.gather(*(use(agent.session(id)) for id in sessions * 2))

    asyncio.run(main())
