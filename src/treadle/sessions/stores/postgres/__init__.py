"""Logs in PostgreSQL, which many machines can share."""

from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.concurrency.threads import Ticker
from treadle.errors import ConfigError, needs_extra
from treadle.sessions.store import Claim
from treadle.sessions.stores.sql import SqlStore
from treadle.sessions.stores.threaded import POLL_SECONDS, Watched

with needs_extra("postgres"):
    from treadle.sessions.stores.postgres.database import LEASE_SECONDS, Database
    from treadle.sessions.stores.postgres.listener import Listener
    from treadle.sessions.stores.postgres.relay import Relay
    from treadle.sessions.stores.postgres.server import Server

__all__ = ["PostgresStore"]


class PostgresStore(SqlStore):
    """Uses up to `connections` for reads and writes, one for leases and one to listen.

    An outage shorter than `patience` seconds only delays its callers. The claims of a process
    that dies or freezes are free after `lease` seconds. It finds out whether it is `pooled`;
    say `False` for a pooler in session mode, through which it can listen.
    """

    def __init__(
        self,
        url: str,
        *,
        connections: int = 8,
        patience: float = 20.0,
        lease: float = LEASE_SECONDS,
        pooled: bool | None = None,
    ) -> None:
        if connections < 1 or lease <= 0:
            raise ConfigError("A PostgresStore needs `connections` and `lease` above zero.")
        self._server, self._relay, self._lease = Server(url, patience, pooled), Relay(), lease
        super().__init__(partial(Database, self._server, self._relay, lease), connections)
        self._relay.channels = self.channels

    def _background(self, backend: Callable[[], Any], watched: Watched) -> list[Ticker]:
        relay = self._relay
        renewer = Ticker(backend, Database.renew, self._lease / 5, lambda: bool(relay.held))
        listener = Ticker(
            lambda: Listener(backend(), relay, watched),
            Listener.tick,
            POLL_SECONDS,
            lambda: bool(relay.held or watched),
        )
        return [renewer, listener]

    def __repr__(self) -> str:
        return f"<PostgresStore: {self._server.name}>"

    async def release(self, claim: Claim) -> None:
        if self._relay.let_go(claim):  # If the server is out of reach, the lease then runs out.
            await super().release(claim)

    def forked(self) -> None:
        super().forked()
        self._relay.forked()
