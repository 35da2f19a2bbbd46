"""How each session was started on this machine, so that a later command can find its agent.

This is kept beside the user's data and never in the log: a log may have been imported, or
written by someone else, and must not choose what code runs or which server is asked.
"""

import os
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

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

    def check_folder(self) -> None:
        """A call that waits, such as `rm -r build`, must not run in another folder."""
        if os.path.isdir(self.folder) and not os.path.samefile(self.folder, "."):
            raise ConfigError(
                f"The session has an open turn that was started in {self.folder}. Go on from there."
            )

    def give_model(self, agent: Agent[Any]) -> None:
        if self.model or self.base_url:
            agent._override(model=as_model(served_at(self.base_url, self.model or agent.model)))

    def load(self, store: str, temporal: str | None) -> Agent[Any]:
        """Load the agent from the launch's folder, since its code may use relative paths."""
        try:
            os.chdir(self.folder)
        except OSError as error:
            raise ConfigError(
                f"The session was started in {self.folder}: {error.strerror}. To go on in the "
                "current folder, name its agent with --agent."
            ) from error
        options = AgentOptions(
            model=self.model, base_url=self.base_url, store=store, temporal=temporal
        )
        return options.load(self.agent)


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


def leave_other_launches(agent: Agent[Any], options: AgentOptions) -> None:
    """Wake no session that a command began in another folder, or with another model."""

    def why(session: str) -> str | None:
        if agent.dispatcher or not (launch := Launches(agent.store).get(session)):
            return None
        if os.path.isdir(launch.folder) and not os.path.samefile(launch.folder, "."):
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
