"""What the workers really did. The ledger takes every line, so it hides no repeat."""

import os
import time
from pathlib import Path
from typing import NamedTuple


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
        self.stalled = Path(f"{path}.stalled")
        """While this file exists, calls that have begun wait to have their effect."""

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


def presence(ledger):
    """A plugin that notes who enters and leaves each turn."""

    async def noted(turn, run):
        ledger.write("enter", turn.session)
        try:
            await run()
        finally:
            ledger.write("leave", turn.session)

    def plugin(host):
        host.around_turn(noted)

    return plugin
