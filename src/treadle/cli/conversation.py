"""What `run` and `chat` share: which session, and how its model is asked."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter
from msgspec.structs import replace

from treadle.agent import Agent
from treadle.agent.loading import served_at
from treadle.cli.launches import Launch, Launches
from treadle.cli.options import check_model_choice
from treadle.cli.problems import note
from treadle.errors import ConfigError
from treadle.models import as_model
from treadle.runtime import Session
from treadle.runtime.options import Options
from treadle.types import Settings
from treadle.types.ids import new_id
from treadle.types.settings import Effort


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Flags:
    resume: Annotated[
        bool, Parameter(name=["--continue", "-c"], help="Go on with this agent's last session.")
    ] = False
    session: Annotated[
        str | None, Parameter(alias="-s", help="Go on with this session, or start it.")
    ] = None
    no_save: Annotated[bool, Parameter(help="Save nothing.")] = False
    thinking: Annotated[
        Literal["off", "on", Effort] | None, Parameter(help="How hard the model reasons.")
    ] = None
    strategy: Annotated[
        str | None, Parameter(help="How tools are shown to the model, such as native or xml.")
    ] = None

    @property
    def options(self) -> Options:
        settings = Settings(thinking=self.thinking) if self.thinking else None
        return Options(surface="cli", strategy=self.strategy, settings=settings)

    async def open(self, agent: Agent[Any], launch: Launch) -> "Conversation":
        if self.resume + self.no_save + (self.session is not None) > 1:
            raise ConfigError("Give only one of --continue, --session and --no-save.")
        if self.no_save:
            return Conversation(agent, agent.session(), launch, self)
        check_model_choice(agent, launch.model, launch.base_url)
        id = await _last_session(agent, launch) if self.resume else self.session
        session = await session_of(agent, new_id() if id is None else id)
        conversation = Conversation(agent, session, launch, self)
        earlier = Launches(agent.store).get(session.id)
        if earlier and (await session.state()).turn:
            earlier.check_folder()
        elif earlier and earlier.folder != launch.folder:
            note(f"This session was last used in {earlier.folder}.")
        chosen = launch.model or launch.base_url or agent.dispatcher
        if earlier and earlier.agent == launch.agent and not chosen:
            conversation.use_model(earlier.model, earlier.base_url)
        return conversation


NO_FLAGS = Flags()


@dataclass
class Conversation:
    agent: Agent[Any]
    session: Session[Any]
    launch: Launch
    flags: Flags

    @property
    def saved(self) -> bool:
        return not self.flags.no_save and self.agent.store != "memory"

    def use_model(self, name: str | None, base_url: str | None) -> None:
        if self.saved:
            check_model_choice(self.agent, name, base_url)
        if name or base_url:
            self.agent.model = as_model(served_at(base_url, name or self.agent.model))
            self.launch = replace(self.launch, model=name, base_url=base_url)

    def remember(self) -> None:
        """Before each message, so that a turn that waits or crashes can be taken up again."""
        if self.saved:
            Launches(self.agent.store).put(self.session.id, self.launch)


async def session_of(agent: Agent[Any], id: str) -> Session[Any]:
    """A session that is new, or is this agent's."""
    session = agent.session(id)
    if (started := (await session.state()).started) and started.agent != agent.name:
        raise ConfigError(
            f"Session {id!r} is with the agent {started.agent!r}, not {agent.name!r}. "
            "Name that agent, or another session."
        )
    return session


async def _last_session(agent: Agent[Any], launch: Launch) -> str:
    """Of those that were started from a terminal with this agent, in this folder if any was."""
    launches, elsewhere = Launches(agent.store), None
    for info in await agent.sessions():
        if (earlier := launches.get(info.id)) and earlier.agent == launch.agent:
            if earlier.folder == launch.folder:
                return info.id
            elsewhere = elsewhere or info.id
    if elsewhere is None:
        raise ConfigError(f"{agent.name} has no session to continue. Leave out --continue.")
    return elsewhere
