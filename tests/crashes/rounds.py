"""What the lives of one round share: a model server, a store, and ledgers that outlast a kill."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Round:
    url: str
    store: str
    folder: Path
    careless: str | None
    """The mistake that the app is to make, which the test must then find."""

    @property
    def sessions(self):
        return [f"{name}{self.folder.name}" for name in "ab"]

    def note(self, ledger, line):
        with open(self.folder / ledger, "a") as file:
            file.write(f"{line}\n")

    def notes(self, ledger):
        path = self.folder / ledger
        return path.read_text().splitlines() if path.exists() else []


class BadGateway(Exception):
    """What a tool raises after its effect, as a client library would."""


def is_unplanned(record):
    return not (record.exc_info and isinstance(record.exc_info[1], BadGateway))


def run_life(live, round, seed, pipe):
    """The whole of a process that is to be killed."""
    logging.getLogger("treadle").addFilter(is_unplanned)
    asyncio.run(live(round, seed, lambda: pipe.send(None)))
