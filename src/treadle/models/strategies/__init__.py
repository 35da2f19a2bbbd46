"""The ways in which tools can be shown to a model, by name."""

from functools import cache
from importlib import import_module

from treadle.errors import ConfigError, unknown_name
from treadle.models.registry import Registry, Undo
from treadle.models.strategies.base import Reader, Strategy

__all__ = ["Reader", "Strategy", "get_strategy", "register_strategy", "strategy_names"]

_BUILT_IN = {
    "nlt": "NLT",
    "xml": "XML",
    "natural": "Natural",
    "hybrid": "Hybrid",
    "constrained": "Constrained",
}
"""The class in the module of each name, which is imported on first use."""

_REGISTERED = Registry({"native": Strategy()})


def strategy_names() -> list[str]:
    """Every value that `strategy=` takes."""
    return sorted({"auto", *_BUILT_IN, *_REGISTERED.current})


def get_strategy(name: str) -> Strategy:
    """The strategy of this name. Only a model can say what `auto` stands for."""
    return _REGISTERED.current.get(name) or _built_in(name)


@cache
def _built_in(name: str) -> Strategy:
    if name not in _BUILT_IN:
        raise ConfigError(unknown_name("strategy", name, strategy_names()))
    strategy: Strategy = getattr(import_module(f"{__name__}.{name}"), _BUILT_IN[name])()
    return strategy


def register_strategy(name: str, strategy: Strategy) -> Undo:
    """Put `strategy` under `name`, over any other. Returns a function that undoes it."""
    if not isinstance(strategy, Strategy):
        raise ConfigError(f"Strategy {name!r} must be an instance of Strategy, not {strategy!r}.")
    if name == "auto":
        raise ConfigError("'auto' stands for the model's own choice. Use another name.")
    return _REGISTERED.register(name, strategy)
