"""Reaching saved sessions, and the agents that carry them on."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter
from msgspec.structs import replace

from treadle.agent import Agent
from treadle.agent.locate import locate
from treadle.cli.conversation import session_of
from treadle.cli.launches import Launches, absolute
from treadle.cli.options import (
    AgentOptions,
    BaseUrl,
    ModelName,
    NotBlank,
    StoreName,
    TemporalAddress,
    check_model_choice,
    default_store,
)
from treadle.cli.stderr import note
from treadle.errors import ConfigError, StoreError
from treadle.runtime import Session
from treadle.sessions import Store
from treadle.types import Event, SessionId


@dataclass
class SavedSessions:
    agent: Agent[Any]
    """The agent that was named, or else one that has nothing but the store."""

    @property
    def store(self) -> Store:
        assert self.agent.open_store
        return self.agent.open_store

    @property
    def launches(self) -> Launches:
        return Launches(self.agent.store)

    async def events(self, session: str) -> list[Event]:
        if events := await self.store.read(SessionId(session)):
            return events
        raise StoreError(f"There is no session {session!r}. See `treadle sessions list`.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    store: StoreName = None
    agent: Annotated[
        NotBlank, Parameter(help="The sessions' agent, as `treadle run` takes it.")
    ] = None

    @asynccontextmanager
    async def open(self, *, create: bool = False) -> AsyncIterator[SavedSessions]:
        path = absolute(self.store or "memory")
        if os.path.isabs(path) and not (create or os.path.exists(path)):
            raise StoreError(f"There is no store at {path}. Check --store.")
        agent: Agent[Any]
        if self.agent:
            agent = self._options().load(self.agent)
        else:
            agent = Agent(store=path if self.store else default_store())
        async with agent:
            yield SavedSessions(agent)

    def nothing(self, what: str) -> None:
        """An agent may have a store of its own, so an empty list says where it looked."""
        hint = " in the default store. For another, give --store or --agent"
        note(f"{what}{'' if self.store or self.agent else hint}.")

    def _options(self) -> AgentOptions:
        return AgentOptions(store=self.store)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ResumeOptions(StoreOptions):
    """The options of a command that carries a saved turn on."""

    model: ModelName = None
    base_url: BaseUrl = None
    temporal: TemporalAddress = None

    @asynccontextmanager
    async def session(self, stored: SavedSessions, id: str) -> AsyncIterator[Session[Any]]:
        """The session, with the agent that was named or that it was started with."""
        await stored.events(id)
        launch = stored.launches.get(id)
        if self.agent:
            check_model_choice(stored.agent, self.model, self.base_url)
            if launch:
                launch.check_folder()
                chosen = self.model or self.base_url or stored.agent.dispatcher
                if launch.agent == str(locate(self.agent)) and not chosen:
                    launch.give_model(stored.agent)
            yield await session_of(stored.agent, id)
            return
        if not launch:
            raise ConfigError(
                f"Session {id!r} was not started with `treadle run` or `treadle chat` here. "
                "Name its agent with --agent."
            )
        if self.model or self.base_url:
            launch = replace(launch, model=self.model or launch.model, base_url=self.base_url)
        async with launch.load(str(stored.agent.store), self.temporal) as agent:
            check_model_choice(agent, self.model, self.base_url)
            yield await session_of(agent, id)

    def _options(self) -> AgentOptions:
        return AgentOptions(
            store=self.store, model=self.model, base_url=self.base_url, temporal=self.temporal
        )


NO_STORE_OPTIONS = StoreOptions()
NO_RESUME_OPTIONS = ResumeOptions()
