"""How each session was started on this machine, so that a later command can find its agent.

This is kept beside the user's data and never in the log: a log may have been imported, or
written by someone else, and must not choose what code runs or which server is asked.
"""

import os
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.agent import Agent
from treadle.agent.loading import served_at
from treadle.agent.locate import data_folder, locate, named_agents
from treadle.cli.options import AgentOptions, default_store
from treadle.cli.text import quoted
from treadle.errors import ConfigError
from treadle.models import as_model
from treadle.types import Principal


class Launch(msgspec.Struct, frozen=True):
    agent: str
    folder: str
    """The current folder at the time."""
    model: str | None = None
    base_url: str | None = None
    principal: Principal | None = None

    @classmethod
    def of(cls, reference: str, options: AgentOptions) -> "Launch":
        return cls(str(locate(reference)), os.getcwd(), options.model, options.base_url)

    @property
    def name(self) -> str:
        """The shortest way to name its agent."""
        names = (name for name, folder in named_agents().items() if str(folder) == self.agent)
        return next(names, self.agent)

    @property
    def is_elsewhere(self) -> bool:
        """A call that waits, such as `rm -r build`, must not run in another folder."""
        return os.path.isdir(self.folder) and not os.path.samefile(self.folder, ".")

    def check_folder(self) -> None:
        if self.is_elsewhere:
            raise ConfigError(
                f"The session has an open turn that was started in {self.folder}. Go on from there."
            )

    def after(self, earlier: "Launch | None", agent: Agent[Any]) -> "Launch":
        """A session that is continued keeps its model, unless another is chosen."""
        check_model_choice(agent, self.model, self.base_url)
        chosen = self.model or self.base_url or agent.dispatcher
        if chosen or not earlier or earlier.agent != self.agent:
            return self
        return self.with_model(agent, earlier.model, earlier.base_url)

    def with_model(self, agent: Agent[Any], model: str | None, base_url: str | None) -> "Launch":
        """Give the agent this model, and return the launch that says so."""
        if model or base_url:
            agent._override(model=as_model(served_at(base_url, model or agent.model)))
        return replace(self, model=model, base_url=base_url)


class Launches:
    """The launches of one store's sessions."""

    def __init__(self, store: object) -> None:
        self._store = absolute(store) if isinstance(store, str | os.PathLike) else ""

    def get(self, session: str) -> Launch | None:
        try:
            return msgspec.json.decode(self._path(session).read_bytes(), type=Launch)
        except (OSError, ValueError):
            return None

    def put(self, session: str, launch: Launch | None) -> None:
        """Keep a session's launch or, with `None`, forget it."""
        path = self._path(session)
        if launch is None:
            path.unlink(missing_ok=True)
        elif self._store != "memory" and launch != self.get(session):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(msgspec.json.encode(launch))

    def _path(self, session: str) -> Path:
        key = f"{self._store.rstrip('/')}\n{session}".encode(errors="replace")
        return data_folder() / "launches" / sha256(key).hexdigest()[:32]


def check_model_choice(agent: Agent[Any], model: str | None, base_url: str | None) -> None:
    """Refuse a model for a saved session whose turns run on workers."""
    if agent.dispatcher and (model or base_url):
        raise ConfigError(
            "Workers use their own model. Give --model and --base-url to `treadle worker`."
        )


def leave_other_launches(agent: Agent[Any], options: AgentOptions) -> None:
    """Wake no session that a command began in another folder, or with another model."""

    def why(session: str) -> str | None:
        if agent.dispatcher or not (launch := Launches(agent.store).get(session)):
            return None
        if launch.is_elsewhere:
            return f"It was started in {launch.folder}. Go on from there."
        if (launch.model, launch.base_url) not in ((None, None), (options.model, options.base_url)):
            return "It was started with another --model or --base-url. Go on with those."
        return None

    agent._sessions.why_to_leave = why


def store_flag(store: object) -> str:
    """What a later command needs in order to find this store. A URL may hold a password."""
    if not isinstance(store, str | os.PathLike):
        return " --agent AGENT"
    if (name := absolute(store)) == default_store():
        return ""
    return f" --store {'URL' if '://' in name else quoted(name)}"


def absolute(store: str | os.PathLike[str]) -> str:
    """A store's name, as it would be written from any other folder."""
    name = os.fspath(store)
    if name == "memory" or "://" in name:
        return name
    return os.path.abspath(os.path.expanduser(name)) + ("/" if name.endswith(("/", os.sep)) else "")
