"""The AGENT argument and the options that go with it, for every command that loads an agent."""

import getpass
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from treadle.agent import Agent, load_agent
from treadle.agent.locate import data_folder, is_agent, named_agents
from treadle.cli.stderr import Warnings, note, prints_to_stderr


def _not_blank(_: object, value: str | None) -> None:
    """Refuse `--store "$UNSET"`. The default in its place could be the wrong store or server."""
    if value is not None and not value.strip():
        raise ValueError("It is blank. Give a value, or leave the option out.")


NotBlank = Annotated[str | None, Parameter(validator=_not_blank)]
AgentName = Annotated[
    str,
    Parameter(
        help="echo, assistant, a name under TOOLS_ROOT, a folder, a stack file or "
        "module:attribute.",
        completer=lambda _: list(named_agents()),
    ),
]
StoreName = Annotated[
    NotBlank,
    Parameter(
        help="Where sessions are kept: x.db, a folder ending in /, a postgresql:// URL or "
        "memory. By default the agent's own store, or one in your data folder."
    ),
]


def user() -> str:
    """Who is at the terminal. In a container, the user may have no name."""
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return "terminal"


def default_store() -> str:
    data_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return str(data_folder() / "sessions.db")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    model: Annotated[NotBlank, Parameter(alias="-m")] = None
    """Use this model in place of the agent's."""
    base_url: NotBlank = None
    """The model's server, such as http://localhost:8000/v1."""
    store: StoreName = None
    temporal: NotBlank = None
    """Hand turns to workers through Temporal at HOST:PORT. Or set TREADLE_TEMPORAL."""

    def load(self, reference: str) -> Agent[Any]:
        """The agent, which always has a store. Close it with `async with`."""
        logging.lastResort = Warnings()
        named = named_agents().get(reference)
        if named and is_agent(Path(reference)) and not named.samefile(reference):
            note(f"{reference} means {named}. For the one in this folder, write ./{reference}.")
        with prints_to_stderr():
            agent = load_agent(
                reference, model=self.model, base_url=self.base_url, store=self.store
            )
        if agent.store is None:
            agent._override(store=default_store())
        if address := self.temporal or os.environ.get("TREADLE_TEMPORAL", "").strip():
            from treadle.workers import Temporal

            agent._override(dispatcher=Temporal(address))
        return agent
