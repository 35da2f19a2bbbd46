"""The agent under test, and its ledger. The ledger takes every line, so it hides no repeat."""

import asyncio
import os
import re
import time
from typing import NamedTuple

from tests.support.server import Answer, Call
from treadle import Agent, Context, Model, tool

REFERENCE = f"{__name__}:desk"


class Line(NamedTuple):
    what: str
    """`enter` or `leave` a turn, `begin` a call, or its `effect`."""
    session: str
    order: str
    pid: int
    at: float


class Ledger:
    def __init__(self, path):
        self._path = path
        self._lines = []
        self._read = 0

    def write(self, what, session, order="-"):
        with open(self._path, "a") as file:
            file.write(f"{what} {session} {order} {os.getpid()} {time.time()}\n")

    def lines(self):
        with open(self._path, "a+b") as file:
            file.seek(self._read)
            whole, end, _ = file.read().rpartition(b"\n")
        self._read += len(whole + end)
        for text in whole.decode().splitlines():
            what, session, order, pid, at = text.split()
            self._lines.append(Line(what, session, order, int(pid), float(at)))
        return self._lines

    def effects(self):
        return [line for line in self.lines() if line.what == "effect"]


def desk(environment=os.environ):
    """Neither tool is idempotent, and neither can be reconciled."""
    ledger = Ledger(environment["DESK_LEDGER"])

    async def effect(order: str, context: Context) -> str:
        ledger.write("begin", context.session, order)
        await asyncio.sleep(0.1)
        ledger.write("effect", context.session, order)
        await asyncio.sleep(0.2)
        return f"done {order};"

    async def noted(turn, run):
        ledger.write("enter", turn.session)
        try:
            await run()
        finally:
            ledger.write("leave", turn.session)

    def presence(host):
        host.around_turn(noted)

    careless = bool(environment.get("DESK_CARELESS"))
    return Agent(
        Model("m", base_url=environment["DESK_MODEL"]),
        name="desk",
        tools=[
            tool(effect, name="ship", idempotent=careless),
            tool(effect, name="refund", idempotent=careless, approval=True),
        ],
        plugins=[presence],
        store=environment.get("DESK_STORE"),
    )


def stubborn_model(seen):
    """Calls for the first order that it has not heard is done, however often it has before."""
    heard = " ".join(seen.results)
    for name, order in re.findall(r"(ship|refund) (\S+);", " ".join(seen.user_texts)):
        if f"done {order};" not in heard:
            return Answer(Call(name, {"order": order}), delay=0.01)
    return Answer("All of your orders are done.", delay=0.01)
