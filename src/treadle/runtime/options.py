"""What one run may override, and what is checked before its first request."""

from typing import Any, TypedDict

from treadle.errors import ConfigError, unknown_name
from treadle.models import Model, ModelAdapter
from treadle.models.strategies import get_strategy
from treadle.runtime.config import checked
from treadle.runtime.core import Runtime
from treadle.runtime.turn import Caller, permits
from treadle.types import Principal, Settings
from treadle.types.settings import Limits, RunOptions

_DEFAULTS = RunOptions()


class Options(TypedDict, total=False):
    id: str | None
    """Names the input, so that sending it again does not run it again."""
    force_tool: str | None
    """The model must call this tool first."""
    strategy: str | None
    settings: Settings | None
    max_steps: int | None
    max_total_tokens: int | None
    max_seconds: float | None
    max_cost: float | None
    surface: str
    """Where the input came from, for the audit trail."""


class RunArguments(Options, total=False):
    """These two are not logged. A turn that is resumed has its session's or its agent's."""

    deps: Any
    model: Model | ModelAdapter | str | None


def logged_options(given: Options) -> RunOptions:
    if not given:
        return _DEFAULTS
    if unknown := given.keys() - RunArguments.__annotations__.keys():
        raise ConfigError(unknown_name("run option", min(unknown), RunArguments.__annotations__))
    if (strategy := given.get("strategy")) and strategy != "auto":
        get_strategy(strategy)
    values: dict[str, Any] = dict(given)
    limits = Limits(**{name: values.get(name) for name in Limits.__struct_fields__})
    kept = {name: values[name] for name in RunOptions.__struct_fields__ if name in values}
    options: RunOptions = checked(
        "the run's options", RunOptions(limits=limits, **kept), RunOptions
    )
    return options


def check_run(
    runtime: Runtime, principal: Principal | None, options: RunOptions, caller: Caller
) -> None:
    """Raise for a message that could not be answered, before it is logged."""
    config, forced = runtime.config, options.force_tool
    unattended = not (caller.can_wait or caller.approver or caller.parent)
    for tool in runtime.demanding_tools():
        if tool.needs_principal and not principal:
            raise ConfigError(
                f"The tool {tool.name!r} acts for a user. Pass principal=, or use agent.bind(...)."
            )
        if tool.approval and unattended and permits(runtime, principal, tool):
            raise ConfigError(
                f"The tool {tool.name!r} needs approval, and this run could never get it. "
                "Give the run a session, or the agent an approver."
            )
    if runtime.instructions is None:
        return  # They may bring tools and a model of their own.
    if forced:
        usable = [tool.name for tool in runtime.tools if permits(runtime, principal, tool)]
        if forced not in usable:
            raise ConfigError(unknown_name("tool to force", forced, usable))
    if caller.parent and not config.model:
        return  # It has its parent's.
    model = runtime.model(caller.model)
    if (options.limits.max_cost, config.max_cost) != (None, None) and not model.has_price:
        raise ConfigError(
            f"max_cost cannot be kept, because {model.name!r} has no known price. "
            "Give it one: Model(..., pricing=Pricing(input=..., output=...))."
        )
