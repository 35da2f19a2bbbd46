"""The options that `run` and `chat` share: which session, and how the model is asked."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from treadle.agent import Agent
from treadle.cli.launches import Launch, Launches
from treadle.errors import ConfigError
from treadle.runtime import Session
from treadle.runtime.options import Options
from treadle.types import Settings
from treadle.types.ids import new_id
from treadle.types.settings import Effort


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Conversation:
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

    async def open(self, agent: Agent[Any], launch: Launch) -> Session[Any]:
        if self.resume + self.no_save + (self.session is not None) > 1:
            raise ConfigError("Give only one of --continue, --session and --no-save.")
        if self.no_save:
            return agent.session()
        if self.resume:
            return agent.session(await _last_session(agent, launch))
        session = agent.session(new_id() if self.session is None else self.session)
        if (started := (await session.state()).started) and started.agent != agent.name:
            raise ConfigError(
                f"Session {session.id!r} is with the agent {started.agent!r}, not "
                f"{agent.name!r}. Name that agent, or another session."
            )
        return session

    def remember(self, agent: Agent[Any], session: Session[Any], launch: Launch) -> None:
        """Before each message, so that a turn that waits or crashes can be taken up again."""
        if not self.no_save:
            Launches(agent.store).put(session.id, launch)


NEW_CONVERSATION = Conversation()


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
