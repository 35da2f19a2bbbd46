"""Reaching saved sessions, and the agents that carry them on."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from cyclopts import Parameter

from treadle.agent import Agent
from treadle.cli.conversation import session_of
from treadle.cli.launches import Launch, Launches, absolute
from treadle.cli.options import AgentOptions, NotBlank, StoreName, default_store
from treadle.cli.stderr import note
from treadle.errors import ConfigError, StoreError
from treadle.runtime import Session
from treadle.sessions import Store
from treadle.types import Event, SessionId


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    store: StoreName = None
    agent: NotBlank = None
    """The sessions' agent, as `treadle run` takes it."""

    def open(self, *, create: bool = False) -> Agent[Any]:
        """The agent that was named, or else one with nothing but the store. Use `async with`."""
        path = absolute(self.store or "memory")
        if os.path.isabs(path) and not (create or os.path.exists(path)):
            raise StoreError(f"There is no store at {path}. Check --store.")
        if not self.agent:
            return Agent(store=path if self.store else default_store())
        options = self if isinstance(self, AgentOptions) else AgentOptions(store=self.store)
        return options.load(self.agent)

    def nothing(self, what: str) -> None:
        """An agent may have a store of its own, so an empty list says where it looked."""
        hint = " in the default store. For another, give --store or --agent"
        note(f"{what}{'' if self.store or self.agent else hint}.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ResumeOptions(AgentOptions, StoreOptions):
    """The options of a command that carries a saved turn on."""

    @asynccontextmanager
    async def session(self, stored: Agent[Any], id: str) -> AsyncIterator[Session[Any]]:
        """The session, with the agent that was named or that it was started with."""
        await events_of(stored, id)
        earlier = Launches(stored.store).get(id)
        named = self.agent or _go_back_to(id, earlier)
        if earlier:
            earlier.check_folder()
        here = replace(self, store=str(stored.store))
        async with nullcontext(stored) if self.agent else here.load(named) as agent:
            Launch.of(named, self).after(earlier, agent)
            yield await session_of(agent, id)


def _go_back_to(id: str, launch: Launch | None) -> str:
    """Enter the folder where a session began, for its code's relative paths. Gives its agent."""
    if not (launch and os.path.isdir(launch.folder)):
        raise ConfigError(
            f"Session {id!r} was not started with `treadle run` or `treadle chat` here, or its "
            "folder is gone. Name its agent with --agent."
        )
    os.chdir(launch.folder)
    return launch.agent


def store_of(stored: Agent[Any]) -> Store:
    assert stored.open_store
    return stored.open_store


async def events_of(stored: Agent[Any], session: str) -> list[Event]:
    if events := await store_of(stored).read(SessionId(session)):
        return events
    raise StoreError(f"There is no session {session!r}. See `treadle sessions list`.")
