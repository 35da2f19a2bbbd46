"""Code mode: scripts that act, wait for approval and fail, and a model that sends them again."""

import asyncio
import random
import re
from collections import Counter
from itertools import count

from tests.support.server import Answer, Call
from treadle import Agent, CallFinished, CallStarted, Model, tool
from treadle.plugins import CodeMode

MISTAKES = {"idempotent": "declare a tool idempotent that is not"}
SCRIPT = """import asyncio, random
await asyncio.gather(look("ORDER"), look("stock"), ship("ORDER a"), ship("ORDER b"))
await refund("ORDER c")
await ship("ORDER d")
assert random.random() < 0.8
"done ORDER;"
"""


def model(seen):
    """Sends the whole script again, once, unless it has heard that it is done."""
    orders = re.findall(r"o\d+-\d+", seen.user_texts[-1])
    since_user = [kind for kind, _ in seen.turns[::-1]].index("user")
    if orders and since_user < 4 and f"done {orders[-1]};" not in seen.results:
        return Answer([Call("run_code", {"code": SCRIPT.replace("ORDER", orders[-1])})])
    return Answer("That is all for now.")


def make_agent(round):
    async def look(what: str) -> int:
        return await asyncio.sleep(0.001, len(what))

    async def effect(order: str) -> None:
        await asyncio.sleep(0.002)
        round.note("effects", order)
        await asyncio.sleep(0.002)

    tools = [
        tool(look, read_only=True),
        tool(effect, name="ship", idempotent=round.careless == "idempotent"),
        tool(effect, name="refund", approval=True),
    ]
    model = Model("m", base_url=round.url, protocol="openai-chat")
    return Agent(model, tools=tools, plugins=[CodeMode()], store=round.store)


async def finish(round, session, result):
    """A manager approves each request, after a while, but none that warns of an earlier call."""
    while result.pending:
        await asyncio.sleep(0.02)
        request = result.pending[0]
        if request.reason == "refund needs approval.":
            round.note("approved", request.arguments["order"])
            result = await session.approve(request.id)
        else:
            round.note("held_back", request.reason)
            result = await session.reject(request.id, "No.")
    return result


async def live(round, seed, ready):
    numbers = count()

    async def use(session):
        if random.Random(seed).random() < 0.8:  # Or else a new message withdraws what waits.
            await finish(round, session, await session.resume())
        while True:
            await session.send(text := f"Do o{seed}-{next(numbers)}.")
            round.note(f"acknowledged-{session.id}", text)
            await finish(round, session, await session.wait())

    agent = make_agent(round)
    await agent.run("Warm up.", session=f"warm-{seed}")
    ready()
    await asyncio.gather(*(use(agent.session(id)) for id in round.sessions))


async def inspect(round, server):
    figures = Counter()
    async with make_agent(round) as agent:
        for session in map(agent.session, round.sessions):
            await finish(round, session, await session.resume())
            result = await finish(round, session, await session.run("Is that all?"))
            figures["stuck"] += result.status != "completed"
            heard = " ".join(server.requests[-1].user_texts)
            acknowledged = round.notes(f"acknowledged-{session.id}")
            figures["acknowledged"] += len(acknowledged)
            figures["lost"] += sum(text not in heard for text in acknowledged)
            for event in await session.events():
                if isinstance(event, CallFinished) and event.name == "run_code":
                    figures[f"scripts_{event.outcome}"] += 1
                    if event.outcome == "ok":  # Then each of its four effects has happened.
                        order = event.text[len("done ") : -1]
                        done = {f"{order} {part}" for part in "abcd"}
                        figures["lost"] += len(done.difference(round.notes("effects")))
                elif isinstance(event, CallFinished):
                    figures["unknown_outcomes"] += event.outcome == "unknown"
                elif isinstance(event, CallStarted):
                    figures["script_starts"] += event.name == "run_code"
    effects = round.notes("effects")
    figures["effects"] += len(effects)
    figures["repeated"] += len(effects) - len(set(effects))
    gated = {it for it in effects if it.endswith(" c")}
    figures["unapproved"] += len(gated.difference(round.notes("approved")))
    figures["repeats_held_back"] += len(round.notes("held_back"))
    return figures
