"""The stores that come with Treadle. Each is imported when it is first asked for."""

import os
import re
from weakref import WeakSet, WeakValueDictionary

from treadle.errors import ConfigError
from treadle.sessions.store import Store
from treadle.tools.reserved import reserve

__all__ = ["open_store"]

_servers: WeakValueDictionary[str, Store] = WeakValueDictionary()
"""Connections are scarce, so all the agents that name one URL share its store."""
_reserved: WeakSet[Store] = WeakSet()


def open_store(store: str | os.PathLike[str] | Store) -> Store:
    """The store that a `store=` setting names. Nothing is opened or made until its first use."""
    opened = _named(store)
    if opened.files and opened not in _reserved:
        # By the name that was given too, since that may lead through a link.
        reserve(*opened.files, *([] if isinstance(store, Store) else [store]))
        _reserved.add(opened)
    return opened


def _named(store: str | os.PathLike[str] | Store) -> Store:
    if isinstance(store, Store):
        return store
    if not isinstance(store, str | os.PathLike):
        raise _unknown(f"A value of type {type(store).__name__}")
    name = os.fspath(store)
    if store == "memory":
        from treadle.sessions.stores.memory import MemoryStore

        return MemoryStore()
    if name.lower().startswith(("postgresql://", "postgres://")):
        from treadle.sessions.stores.postgres import PostgresStore

        return _servers.get(name) or _servers.setdefault(name, PostgresStore(name))
    # These may hold a password, so they are not quoted.
    if url := re.match(r"\s*([\w+]{2,}):/", name):
        raise _unknown(f"This {url[1]}: URL")
    if "password" in name.lower() and "=" in name:
        raise _unknown("A connection string")
    path = os.path.expanduser(name)
    if path.endswith(("/", os.sep)) or os.path.isdir(path):
        from treadle.sessions.stores.jsonl import JsonlStore

        return JsonlStore(path)
    if path.lower().endswith((".db", ".sqlite", ".sqlite3")):
        from treadle.sessions.stores.sqlite import SqliteStore

        return SqliteStore(path)
    raise _unknown(repr(name))


def _unknown(what: str) -> ConfigError:
    return ConfigError(
        f'{what} does not name a store. Use "memory", a SQLite file ending in .db, .sqlite or '
        '.sqlite3, a folder ending in "/" for JSON Lines, a postgresql:// URL, or a Store.'
    )
