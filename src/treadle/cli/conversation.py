"""What `run` and `chat` share: which session, who it acts for, and how its model is asked."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter
from msgspec.structs import replace

from treadle.agent import Agent
from treadle.cli.launches import Launch, Launches, check_model_choice
from treadle.cli.options import AgentOptions, NotBlank
from treadle.cli.stderr import note
from treadle.cli.turns import TurnPrinter
from treadle.errors import ConfigError, StoreError
from treadle.runtime import Options, Session
from treadle.tools import Tool
from treadle.types import InputQueued, Principal, Settings
from treadle.types.data import new_id
from treadle.types.messages import text_of
from treadle.types.settings import Effort

_RECALLED_SESSIONS = 10
_RECALLED_CHARACTERS = 4000
"""A longer message was piped or pasted."""

PrincipalId = Annotated[
    NotBlank, Parameter(help="Act for this user, as an app's routes need. The session is theirs.")
]
Scopes = Annotated[
    tuple[str, ...],
    Parameter(
        help="Give the principal only this, such as tools:read. It may be repeated.",
        show_default=False,
    ),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    resume: Annotated[bool, Parameter(name=["--continue", "-c"])] = False
    """Go on with this agent's last session."""
    session: Annotated[str | None, Parameter(alias="-s")] = None
    """Go on with this session, or start it."""
    no_save: bool = False
    """Save nothing."""
    thinking: Literal["off", "on", Effort] | None = None
    """How hard the model reasons."""
    strategy: str | None = None
    """How tools are shown to the model, such as native or xml."""
    principal: PrincipalId = None
    scope: Scopes = ()

    @property
    def options(self) -> Options:
        settings = Settings(thinking=self.thinking) if self.thinking else None
        return Options(surface="cli", strategy=self.strategy, settings=settings)

    async def open(self, agent: Agent[Any], named: str, options: AgentOptions) -> "Conversation":
        """The conversation with an agent that was loaded by this name, and with these options."""
        if self.resume + self.no_save + (self.session is not None) > 1:
            raise ConfigError("Give only one of --continue, --session and --no-save.")
        launch, id = Launch.of(named, options), self.session
        if self.resume:
            id = await _last_session(agent, launch, self.principal)
        elif id is None and not self.no_save:
            id = new_id()
        earlier = Launches(agent.store).get(id) if id else None
        launch = replace(launch, principal=self._acting_for(earlier))
        session = await session_of(agent, id, launch.principal)
        if earlier and ((state := await session.state()).turn or state.kept):
            earlier.check_folder()
        elif earlier and earlier.is_elsewhere:
            note(f"This session was last used in {earlier.folder}.")
        return Conversation(agent, session, launch.after(earlier, agent) if id else launch, self)

    def _acting_for(self, earlier: Launch | None) -> Principal | None:
        """A session that is continued keeps its principal and scopes, unless others are given."""
        before = earlier.principal if earlier else None
        if before and self.principal in (None, before.id):
            return Principal(before.id, self.scope or before.scopes)
        if self.principal:
            return Principal(self.principal, self.scope or ("tools:*",))
        if self.scope:
            raise ConfigError("Say who acts: --principal ID.")
        return None


@dataclass
class Conversation:
    agent: Agent[Any]
    session: Session[Any]
    launch: Launch
    flags: SessionOptions

    @property
    def saved(self) -> bool:
        return not self.flags.no_save and self.agent.store != "memory"

    def check_principal(self, tools: Iterable[Tool]) -> None:
        """Refuse a tool that needs a principal, with the remedy in the command line's words."""
        for tool in tools:
            if tool.needs_principal and not self.session.principal:
                raise ConfigError(f"The tool {tool.name!r} acts for a user. Give --principal ID.")

    def use_model(self, name: str | None, base_url: str | None) -> None:
        if self.saved:
            check_model_choice(self.agent, name, base_url)
        self.launch = self.launch.with_model(self.agent, name, base_url)

    def printer(self, *, json: bool = False) -> TurnPrinter:
        return TurnPrinter(self.agent.store if self.saved else None, json=json)

    async def typed_before(self) -> list[str]:
        """The messages of the last few sessions. They come from the logs, and go with them."""
        launches, typed = Launches(self.agent.store), list[str]()
        with suppress(StoreError):  # Damage to another session must not keep this one shut.
            for info in reversed(await self.agent.sessions(limit=_RECALLED_SESSIONS)):
                if launches.get(info.id):  # Or else it is no session of this user's.
                    events = await self.agent.session(info.id).events()
                    said = (it.message for it in events if type(it) is InputQueued)
                    typed += [text_of(message.parts[-1:]) for message in said if message]
        return [text for text in typed if 0 < len(text) <= _RECALLED_CHARACTERS]

    def remember(self) -> None:
        """Save the launch before each message, so that a later command can carry the turn on."""
        if self.saved:
            Launches(self.agent.store).put(self.session.id, self.launch)


async def session_of(
    agent: Agent[Any], id: str | None, principal: Principal | None = None
) -> Session[Any]:
    """A session that is new, or whose last turn is this agent's."""
    session = agent.session(id, principal=principal)
    turns = (await session.state()).turns
    if turns and (other := turns[-1].input.agent) != agent.name:
        raise ConfigError(
            f"Session {id!r} is with the agent {other!r}, not {agent.name!r}. "
            "Name that agent, or another session."
        )
    return session


async def _last_session(agent: Agent[Any], launch: Launch, owner: str | None) -> str:
    """This agent's last session from a terminal, in this folder if there is one."""
    launches, elsewhere = Launches(agent.store), None
    for info in await agent.sessions():
        earlier = launches.get(info.id) if owner in (None, info.owner) else None
        if earlier and earlier.agent == launch.agent:
            if earlier.folder == launch.folder:
                return info.id
            elsewhere = elsewhere or info.id
    if elsewhere is None:
        raise ConfigError(f"{agent.name} has no session to continue. Leave out --continue.")
    return elsewhere
