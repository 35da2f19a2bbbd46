"""Reaching Temporal, and asking it for a worker."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar
from urllib.parse import quote
from weakref import WeakKeyDictionary

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RetryConfig, RPCError, RPCStatusCode

from treadle.errors import ConfigError, StoreError, unknown_name
from treadle.sessions import Store
from treadle.sessions.effects import store_identity
from treadle.types import AgentId, SessionId
from treadle.workers.workflow import HEARTBEAT_TIMEOUT, SessionWorkflow

T = TypeVar("T")
_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\da-f:.]+\]):(\d{1,5})", re.ASCII | re.IGNORECASE)
_REFUSALS = (
    RPCStatusCode.INVALID_ARGUMENT,
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.UNIMPLEMENTED,
)


class Temporal:
    """A `Dispatcher`: `Agent(dispatcher=Temporal("host:7233"))` hands its turns to workers.

    Args:
        patience: Seconds of outage that a call waits through before it raises `StoreError`.
        options: For `Client.connect`, such as `namespace`, `api_key` and `tls`. They override
            Temporal's own variables, such as `TEMPORAL_NAMESPACE`.
    """

    def __init__(self, address: str, *, patience: float = 10, **options: Any) -> None:
        found = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
        if not (found and 0 < int(found[1]) < 2**16):  # It is not quoted: it may hold a password.
            raise ConfigError(
                "Temporal's address is HOST:PORT, such as localhost:7233, with no scheme or "
                "password. Give a key in TEMPORAL_API_KEY."
            )
        if not patience > 0:
            raise ConfigError(f"`patience` is a number of seconds above zero, not {patience}.")
        known = list(inspect.signature(Client.connect).parameters)
        for option in options.keys() - known:  # Or it would fail only once a message is saved.
            raise ConfigError(unknown_name("Temporal option", option, known))
        self.address = found[0]
        self._patience = patience
        try:
            settings = ClientConfig.load_client_connect_config(disable_file=True)
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"The TEMPORAL_* variables cannot be used: {error}") from error
        self._options: dict[str, Any] = {**settings, **options, "target_host": self.address}
        self._client: Client | None = None
        self._identities: WeakKeyDictionary[Store, str] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"Temporal({self.address!r})"

    async def dispatch(
        self, agent: AgentId, session: SessionId, store: Store | None = None
    ) -> None:
        """Have a worker look at a session. With no `store`, any worker of that name may get it."""
        route = await self.route(agent, store)
        try:
            await self._persist(partial(self._start_or_signal, route, session))
        except StoreError as error:
            raise StoreError(
                f"{error} What you sent to session {session!r} is saved, and a worker finds it "
                "once Temporal is back. Resend it only with the same id."
            ) from error.__cause__

    async def route(self, agent: str, store: Store | None) -> str:
        """What the agent's task queue and workflows are named after."""
        if store and store not in self._identities:
            self._identities[store] = await store_identity(store)
        return f"{agent}@{self._identities[store]}" if store else agent

    async def connect(self) -> Client:
        """A client of its own, for a namespace that is known to exist."""

        async def connected() -> Client:
            client = await Client.connect(**self._options)
            await describe_namespace(client)
            return client

        return await self._persist(connected)

    async def _start_or_signal(self, route: str, session: SessionId) -> None:
        if not self._client:
            # A lazy client connects once, however many calls meet, and then serves any event loop.
            # Its own retries would print warnings on standard output, which may be a protocol's.
            own: dict[str, Any] = {"lazy": True, "retry_config": RetryConfig(max_retries=1)}
            self._client = await Client.connect(**own | self._options)
        await self._client.start_workflow(
            SessionWorkflow.run,
            session,
            id=workflow_id(route, session),
            task_queue=task_queue(route),
            start_signal="wake",
            task_timeout=HEARTBEAT_TIMEOUT,
            rpc_timeout=timedelta(seconds=self._patience),
        )

    async def _persist(self, call: Callable[[], Awaitable[T]]) -> T:
        name, cause, pause = f"Temporal at {self.address}", "no answer", 0.0
        try:
            async with asyncio.timeout(self._patience):
                while True:
                    try:
                        return await call()
                    except (RPCError, RuntimeError) as error:  # The second is a failed connection.
                        cause = _cause(error)
                        if isinstance(error, RPCError) and error.status in _REFUSALS:
                            raise StoreError(
                                f"{name} refused the request: {cause}. Check its address, "
                                f"TEMPORAL_NAMESPACE and TEMPORAL_API_KEY."
                            ) from error
                    await asyncio.sleep(pause := min(pause * 2 + 0.05, 1))
        except TimeoutError:
            raise StoreError(
                f"{name} has been out of reach for {self._patience:g} s ({cause}). Check that it "
                f"runs, and its address."
            ) from None


def _cause(error: Exception) -> str:
    """A failed connection comes as a dump of nested errors. The innermost has a `message`."""
    text = " ".join(str(error).split())
    found = re.search(r'.*message: "([^"]+)"', text)
    return (found[1] if found else text).rstrip(".")


async def describe_namespace(client: Client) -> None:
    """Check the connection. An API key may do this, and may be denied the health service."""
    request = DescribeNamespaceRequest(namespace=client.namespace)
    await client.workflow_service.describe_namespace(request)


def task_queue(route: str) -> str:
    return _name("treadle", route)


def workflow_id(route: str, session: str) -> str:
    return _name("treadle", route, session)


def _name(*parts: str) -> str:
    """Distinct for distinct parts, and within the 255 characters of Temporal's SQL schemas."""
    name = "/".join(quote(part, safe="") for part in parts)
    return name if len(name) <= 200 else f"{name[:160]}#{sha256(name.encode()).hexdigest()[:32]}"
