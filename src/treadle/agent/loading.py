"""From the name of an agent, in any of its forms, to the agent."""

import os
from pathlib import Path
from typing import Any

from treadle.agent.agent import Agent
from treadle.errors import ConfigError
from treadle.models import Model, ModelAdapter
from treadle.sessions import Store


def load_agent(
    reference: str | os.PathLike[str],
    *,
    model: Model | ModelAdapter | str | None = None,
    base_url: str | None = None,
    store: Store | str | os.PathLike[str] | None = None,
) -> Agent[Any]:
    """Load a built-in agent, a name under `TOOLS_ROOT`, a folder, a stack file or `module:name`.

    The keywords override what the agent itself sets.
    """
    from treadle.agent.locate import locate  # A program that builds its agent needs none of these.

    found = locate(reference)
    if isinstance(found, Path):
        from treadle.agent.folder import read_agent

        agent = read_agent(found)
    else:
        agent = _imported(found)
    if model or base_url:
        agent._override(model=served_at(base_url, model or agent.model))
    if store is not None:
        agent._override(store=store)
    return agent


def _imported(reference: str) -> Agent[Any]:
    from treadle.agent.code import import_or_make

    found = import_or_make(reference, "an agent")
    if not isinstance(found, Agent):
        raise ConfigError(
            f"{reference} is a {type(found).__name__}. Name an Agent, or a function that "
            "returns one."
        )
    return found


def served_at(
    base_url: str | None, model: Model | ModelAdapter | str | None
) -> Model | ModelAdapter | str:
    if not (model := model or os.environ.get("TREADLE_MODEL", "").strip()):
        raise ConfigError("A base URL needs the name of a model that it serves. Give that too.")
    if not base_url:
        return model
    if isinstance(model, Model):
        return model.replace(base_url=base_url)
    return Model(model, base_url=base_url)
