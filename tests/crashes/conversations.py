"""An app with side effects, approvals and steering, and a model that does its worst with it."""

import asyncio
import random
import re
from collections import Counter
from contextlib import suppress
from itertools import count

from tests.crashes.rounds import BadGateway
from tests.support.server import PROTOCOLS, Answer, Call, Think
from treadle import (
    NOT_DONE,
    Agent,
    ApprovalClosed,
    CallFinished,
    ConfigError,
    Context,
    InputQueued,
    Model,
    ToolError,
    tool,
)

TOOLS = ("ship", "refund", "notify", "credit")
MISTAKES = {
    "idempotent": "declare a tool idempotent that is not",
    "tool-error": "raise ToolError after an effect",
    "once-per": "leave once_per out",
    "resend": "send a message again under a new id",
}


def model(seen):
    """Does each order, and tries again whenever it has not heard "done", mostly in other words."""
    orders = re.findall(rf"({'|'.join(TOOLS)}) (o\d+-\d+);", " ".join(seen.user_texts))
    heard = " ".join(seen.results + seen.user_texts)
    since_user = [kind for kind, _ in seen.turns[::-1]].index("user")
    calls = [
        Call(name, {"order": order, "remark": f"{order}, wording {len(seen.results) // 2}"})
        for name, order in orders[-3:]
        if f"done {order};" not in heard
    ]
    if calls and since_user < 6:
        return Answer([Think("Working."), *calls], delay=0.0002)
    return Answer("That is all for now.", delay=0.0002)


def make_agent(round, dice):
    def answer(order):
        if dice.random() < 0.25:
            round.note("failed", order)
            raise ToolError("No answer.") if round.careless == "tool-error" else BadGateway()
        return f"done {order};"

    async def effect(order: str, remark: str) -> str:
        await asyncio.sleep(0.005)
        round.note("effects", order)
        await asyncio.sleep(0.005)
        return answer(order)

    def notify(order: str, remark: str, context: Context) -> str:
        if (line := f"{order} {context.idempotency_key}") not in round.notes("effects"):
            round.note("effects", line)
        return answer(order)

    tools = [
        tool(effect, name="ship", idempotent=round.careless == "idempotent"),
        tool(effect, name="refund", approval=True),
        tool(notify, idempotent=True),
        tool(effect, name="credit", once_per=None if round.careless == "once-per" else ["order"]),
    ]
    protocol = dice.choice(list(PROTOCOLS))
    return Agent(Model("m", base_url=round.url, protocol=protocol), tools=tools, store=round.store)


def done_orders(round):
    return [line.split()[0] for line in round.notes("effects")]


async def decide(round, session, dice):
    """A manager approves most requests, but none that warns of an earlier call."""
    for request in await session.pending():
        with suppress(ApprovalClosed):
            if "earlier" in request.reason or dice.random() < 0.2:
                round.note("held_back", request.reason)
                await session.reject(request.id, "No.")
            else:
                round.note("approved", request.arguments["order"])
                await session.approve(request.id)


async def resolve(round, session):
    """An operator looks each unknown outcome up in the books."""
    for id, call in (await session.state()).unknown.items():
        order = call.arguments["order"]
        with suppress(ConfigError):  # It has been settled meanwhile.
            if order in done_orders(round):
                await session.resolve(id, f"done {order};")
            elif call.name != "notify":  # Its retry needs no approval, so it may be under way.
                await session.resolve(id, NOT_DONE)


async def live(round, seed, ready):
    """Use the sessions at random, from two tasks each."""
    dice, numbers = random.Random(seed), count()

    async def say(session, text, id):
        round.note(f"sent-{session.id}", text)
        await getattr(session, dice.choice(["run", "send", "steer", "steer"]))(text, id=id)
        round.note(f"acknowledged-{session.id}", text)

    async def order(session):
        text = f"{dice.choice(TOOLS)} o{seed}-{next(numbers)};"
        asked = map(agent.session, round.sessions) if text.startswith("credit") else [session]
        await asyncio.gather(*(say(each, text, text) for each in asked))

    async def resend(session):
        if sent := round.notes(f"sent-{session.id}"):
            text = dice.choice(sent[-3:])
            round.note("resent", text)
            await say(session, text, None if round.careless == "resend" else text)

    async def use(session):
        for _ in range(1000):
            match dice.choice(["order"] * 4 + ["decide"] * 2 + ["resume", "resend", "resolve"]):
                case "order":
                    await order(session)
                case "decide":
                    await decide(round, session, dice)
                case "resume":
                    await session.resume()
                case "resend":
                    await resend(session)
                case "resolve":
                    await resolve(round, session)
            await asyncio.sleep(dice.random() / 50)

    agent = make_agent(round, dice)
    await agent.run("Warm up.", session=f"warm-{seed}")
    ready()
    await asyncio.gather(*(use(agent.session(id)) for id in round.sessions * 2))


async def inspect(round, server):
    figures, dice = Counter(), random.Random(round.folder.name)
    async with make_agent(round, dice) as agent:
        for session in map(agent.session, round.sessions):
            await session.resume()
            await session.send("Is that all?")
            for _ in range(100):
                if (result := await session.wait()).status != "waiting":
                    break
                await decide(round, session, dice)
            figures["stuck"] += result.status != "completed"
            heard = " ".join(server.requests[-1].user_texts)
            acknowledged = set(round.notes(f"acknowledged-{session.id}"))
            figures["acknowledged"] += len(acknowledged)
            figures["lost"] += sum(text not in heard for text in acknowledged)
            events = await session.events()
            figures["unknown_outcomes"] += sum(
                isinstance(event, CallFinished) and event.outcome == "unknown" for event in events
            )
            texts = [event.message.text for event in events if isinstance(event, InputQueued)]
            figures["repeated"] += len(texts) - len(set(texts))
            gated = {text[len("refund ") : -1] for text in texts if text.startswith("refund")}
            done = gated.intersection(done_orders(round))
            figures["unapproved"] += len(done.difference(round.notes("approved")))
    effects = done_orders(round)
    figures["effects"] += len(effects)
    figures["repeated"] += len(effects) - len(set(effects))
    figures["failed_after_effect"] += len(round.notes("failed"))
    figures["resent"] += len(round.notes("resent"))
    figures["repeats_held_back"] += sum("earlier" in it for it in round.notes("held_back"))
    return figures
