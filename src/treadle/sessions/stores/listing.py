"""The index of a JSON Lines folder, which is read from the files themselves."""

import os
from collections.abc import Iterator
from contextlib import suppress

from treadle.errors import StoreError, logger
from treadle.sessions.effects import children_in
from treadle.sessions.store import SessionInfo
from treadle.sessions.stores.files import Stamp, stamp
from treadle.sessions.stores.logfile import file_name, reading
from treadle.types.data import SessionId

MAX_REMEMBERED = 5000
"""Rows that are kept from one listing to the next. Any further files are read each time."""


class Listing:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._remembered: dict[str, tuple[Stamp, SessionInfo | None]] = {}

    def rows(self) -> Iterator[SessionInfo]:
        kept: dict[str, tuple[Stamp, SessionInfo | None]] = {}
        with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                if not (entry.name.endswith(".jsonl") and entry.is_file()):
                    continue
                now, known = stamp(entry.path), self._remembered.get(entry.name)
                try:
                    row = known if known and known[0] == now else (now, self._info(entry.name))
                except OSError as error:  # It may pass, so it is not remembered.
                    logger.warning("%s is left out of the sessions: %s", entry.path, error)
                    continue
                if len(kept) < MAX_REMEMBERED:
                    kept[entry.name] = row
                if row[1] and row[1].seq:
                    yield row[1]
        self._remembered = kept

    def children(self, parent: SessionId) -> list[SessionId]:
        """Found by the calls in their parent's log, so that no other file is looked at."""
        try:
            with reading(os.path.join(self._folder, file_name(parent))) as log:
                _, events = log.read(0)
        except FileNotFoundError:
            return []
        except StoreError:  # A damaged session can still be deleted whole.
            return [info.id for info in self.rows() if info.parent == parent]
        found = (self._info(file_name(child)) for child in children_in(events))
        return [info.id for info in found if info and info.parent == parent]

    def _info(self, name: str) -> SessionInfo | None:
        try:
            with reading(os.path.join(self._folder, name)) as log:
                if log.session is None:
                    return None
                for session in (log.session, SessionId(name.removesuffix(".jsonl"))):
                    if file_name(session) == name:  # The second is a copy under a plain name.
                        return log.info(session)
            raise StoreError(f"Name {name} with lower-case letters, digits, '-' and '_' only.")
        except FileNotFoundError:
            return None
        except StoreError as error:  # One bad file must not hide the rest.
            logger.warning("A file is left out of the sessions in %s. %s", self._folder, error)
            return None
