"""Reaching the server: its address, connections that cannot hang, and outages."""

import re
import time
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import OperationalError
from psycopg.conninfo import conninfo_to_dict

from treadle.errors import ConfigError, StoreError

ANSWER_SECONDS = 15.0
"""A server that takes longer over one statement counts as down."""
FIRST_PATIENCE = 2.0
"""A server that has never answered is more likely to be misnamed than restarting."""

_SETTINGS = """
    SET {0} idle_in_transaction_session_timeout = '3s';  -- A frozen client soon loses its locks,
    SET {0} tcp_user_timeout = '5s';                     -- also one that has stopped reading.
    SET {0} lock_timeout = '10s';
    SELECT set_config('synchronous_commit', 'on', '{0}' = 'LOCAL')
    WHERE current_setting('synchronous_commit') = 'off'
"""
_DIRECT = f"SET default_transaction_isolation = 'read committed'; {_SETTINGS.format('SESSION')}"
BEGIN_POOLED = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS.format('LOCAL')}"
# A lost connection, a deadlock, a shutdown, a primary that has become a standby, or a time-out.
_PASSING = ("08", "40", "57", "25006", "25P03", "25P04", "55P03")


class Connection(psycopg.Connection[tuple[Any, ...]]):
    pooled = False
    """Each transaction may get another server process, so none may leave anything behind."""
    migrating = False
    """A migration reads whole tables, and takes as long as that does."""

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        bounded = timeout is None and not self.migrating
        return super().wait(gen, interval, ANSWER_SECONDS if bounded else timeout)


class Server:
    """Shared by a store's threads, so that they sit one outage out together."""

    def __init__(self, url: str, patience: float, pooled: bool | None) -> None:
        self._address = address = _parse(url)
        place = ":".join(filter(None, (address.get("host"), address.get("port"))))
        self.name = f"PostgreSQL at {place or 'its default address'}/{address.get('dbname', '')}"
        self._patience = patience
        self._pooled = pooled
        self._reached = False
        self._down_since: float | None = None
        self._failed_at = 0.0
        self._cause = ""

    def connect(self) -> Connection:
        defaults = {"connect_timeout": 5, "fallback_application_name": "treadle"}
        options: dict[str, Any] = defaults | self._address | {"client_encoding": "utf8"}
        connection = Connection.connect(autocommit=True, **options)
        try:
            # A pooler greets its clients with a process id of its own making.
            ((pid,),) = connection.execute("SELECT pg_backend_pid()")
            if self._pooled or (self._pooled is None and pid != connection.info.backend_pid):
                connection.pooled, connection.prepare_threshold = True, None
            else:
                connection.execute(_DIRECT)
        except BaseException:
            connection.close()
            raise
        self._reached = True
        return connection

    def answered(self) -> None:
        self._down_since = None

    def failed(self, error: psycopg.Error, began: float) -> None:
        """Note a try that began at this time. Raises, unless the fault is one that passes."""
        self._cause = cause = " ".join(str(error.diag.message_primary or error).split())
        state = error.sqlstate
        if not (state.startswith(_PASSING) if state else isinstance(error, OperationalError)):
            raise StoreError(f"{self.name} refused the request: {cause}") from error
        if self._down_since is None or began - self._failed_at > self._patience:
            self._down_since = began
        self._failed_at = time.monotonic()

    def check(self, asked_at: float, failing_since: float | None) -> None:
        """Give up if the outage is long, and a try has failed since this request was made.

        A request can also keep failing on its own, while others are answered.
        """
        patience = self._patience if self._reached else min(self._patience, FIRST_PATIENCE)
        since = min(filter(None, (self._down_since, failing_since)), default=None)
        if since is not None and self._failed_at >= max(asked_at, since + patience):
            raise StoreError(
                f"{self.name} has been out of reach for {self._failed_at - since:.0f} s: "
                f"{self._cause.rstrip('.?')}. Check that it runs, and the store's URL."
            )


def _parse(url: str) -> dict[str, Any]:
    """libpq quotes a URL that it cannot read, and can take part of a password for the host."""
    scheme, _, rest = url.strip().partition("://")
    misplaced = re.match(r"[^@/]*[@/][^?]*@", rest)
    with suppress(psycopg.Error, ValueError):
        address: dict[str, Any] = conninfo_to_dict(f"{scheme.lower()}://{rest}")
        if not misplaced and re.fullmatch(r"[\d,]*", address.get("port", "")):
            return address
    raise ConfigError(
        "The PostgreSQL URL cannot be read. Write postgresql://user:password@host:port/database, "
        "with @ as %40, / as %2F and % as %25 in the password, and only options that libpq knows."
    )
