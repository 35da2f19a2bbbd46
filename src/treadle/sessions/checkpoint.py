"""A checkpoint: a long session's folded state, kept so that opening it need not read the log.

It is only a cache, in a record of its own. The whole `SessionState` is pickled, so a new field
needs nothing here. Only the fields that grow with each turn are cut down to their ends.
"""

import asyncio
import io
import pickle
from base64 import b64decode, b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from threading import Lock
from typing import Any

import msgspec

from treadle.errors import StoreError
from treadle.sessions import log
from treadle.sessions.effects import RECORDS, checkpoint_id
from treadle.sessions.fold import fold
from treadle.sessions.past import Partial, PartialDict, PartialList, key_digest
from treadle.sessions.state import SessionState, TurnState
from treadle.sessions.store import Checkpoint, Store
from treadle.types.data import AgentId, SessionId
from treadle.types.events import Event, PluginEvent, SessionStarted

_GROWING = ("turns", "inputs", "turn_of", "transcript")
_REBUILD: Any = Event().__reduce__()[0]
"""The function with which msgspec unpickles a struct that has keyword fields."""
_SOURCES = sorted(Path(__file__).parents[1].glob("types/*.py"))
_SOURCES += [Path(__file__).with_name(f"{it}.py") for it in ("state", "fold", "past", "checkpoint")]
_CODE = b""
"""A digest of all that a state depends on. With no source to read, there are no checkpoints."""
with suppress(OSError):
    _CODE = blake2b(b"".join(path.read_bytes() for path in _SOURCES)).digest()


def _seal(pickled: bytes) -> str:
    """Differs if the bytes are damaged, or were written by other code."""
    return blake2b(pickled, key=_CODE).hexdigest()


async def save(store: Store, session: SessionId) -> None:
    """The state is folded afresh, since a live one also holds what was never stored."""
    own, record = log.Log(store, session, skim=True), checkpoint_id(session)
    state = await own.refresh()
    if not (_CODE and state.started):
        return
    skipped = {name: _cut(state, name) for name in _GROWING}
    pickled = pickle.dumps((state, skipped, own.weigh(), own.lacks_data), protocol=5)
    first = SessionStarted(AgentId(""), state.started.owner, RECORDS)
    event = PluginEvent(_seal(pickled), b64encode(pickled).decode())
    await store.delete(record)
    await store.append(record, [first, event], after=0, exclusive=True)
    if await store.event(session, 1) != state.started:  # It has been deleted meanwhile.
        await store.delete(record)


def _cut(state: SessionState, name: str) -> tuple[int, bytes]:
    """Leave only a field's end in it, and give the `skipped` and `digests` of the rest."""
    end, skipped, digests = getattr(state, name), 0, b""
    if isinstance(end, Partial):
        end, skipped, digests = end.end, end.skipped, end.digests
    keep = len(state.history) + 1 if name == "transcript" else log.KEPT_TURNS
    cut = 0 if state.kept else max(len(end) - keep, 0)  # A kept request changes its old turn.
    if isinstance(end, dict):
        digests += b"".join(map(key_digest, islice(end, cut)))
    setattr(state, name, _between(end, cut, None))
    return skipped + cut, digests


def _between(items: Any, start: int, stop: int | None) -> Any:
    is_dict = isinstance(items, dict)
    return dict(islice(items.items(), start, stop)) if is_dict else items[start:stop]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Whoever can write to a store must not be able to run code through it."""
        if module.startswith(("treadle.types.", "treadle.sessions.state")) and "." not in name:
            found = super().find_class(module, name)
            is_data = is_dataclass(found) or isinstance(found, type(msgspec.Struct))
            if is_data and found.__module__ == module:
                return found
        elif (module, name) == (_REBUILD.__module__, _REBUILD.__name__):
            return _REBUILD
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data.")


def restore(
    store: Store, session: SessionId, event_at: Callable[[SessionId, int], Event | None]
) -> Checkpoint | None:
    """A session's checkpoint, if it has one that is whole, of this code and of this very log."""
    try:
        if not (_CODE and type(event := event_at(checkpoint_id(session), 2)) is PluginEvent):
            return None
        if event.name != _seal(pickled := b64decode(event.data)):
            return None
        unpickler = _Unpickler(io.BytesIO(pickled))
        state, skipped, size, lacks_data = unpickler.load()
        first, last = event_at(session, 1), event_at(session, state.seq)
    except (StoreError, OSError, ValueError, TypeError, pickle.UnpicklingError):
        return None
    if not (last and first == state.started and last.id == state.last_id):
        return None
    unpickled: list[Any] = [*unpickler.memo.copy().values()]
    past = _Past(store, session, state, {it.seq: it for it in unpickled if type(it) is TurnState})
    for name, (count, digests) in skipped.items():
        if count:
            kind = PartialDict if isinstance(end := getattr(state, name), dict) else PartialList
            setattr(state, name, kind(partial(past.start, name), count, digests, end))
    return Checkpoint(state, size, lacks_data)


class _Past:
    """What a checkpoint has skipped. It is folded once, when any of it is first asked for."""

    def __init__(
        self, store: Store, session: SessionId, state: SessionState, turns: dict[int, TurnState]
    ) -> None:
        self._store, self._session = store, session
        self._state = state
        self._turns = turns
        """Those that the state has already. Each stays one object, since the fold changes it."""
        self._starts: dict[str, Any] = {}
        self._lock = Lock()

    def start(self, name: str) -> Any:
        with self._lock:
            self._starts = self._starts or self._fold()
        return self._starts[name]

    def _fold(self) -> dict[str, Any]:
        seq = self._state.seq
        with ThreadPoolExecutor(1) as thread:  # Its caller cannot await, and may be on a loop.
            events, _ = thread.submit(asyncio.run, self._store.skim(self._session)).result()
        if len(events) < seq or events[0] != self._state.started:
            raise StoreError("The session has been deleted.")
        whole, starts = fold(events[:seq]), {}
        for name in _GROWING:
            count = getattr(getattr(self._state, name), "skipped", 0)
            start = starts[name] = _between(getattr(whole, name), 0, count)
            for key, item in start.items() if isinstance(start, dict) else enumerate(start):
                if type(item) is TurnState:
                    start[key] = self._turns.get(item.seq, item)
        return starts
