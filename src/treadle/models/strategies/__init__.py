"""The ways in which tools can be shown to a model, by name."""

from collections.abc import Callable
from importlib import import_module

from treadle.errors import ConfigError, unknown_name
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

_loaded: dict[str, Strategy] = {"native": Strategy()}
_registered: dict[str, list[Strategy]] = {}


def strategy_names() -> list[str]:
    """Every value that `strategy=` takes."""
    return sorted({"auto", "native", *_BUILT_IN, *_registered})


def get_strategy(name: str) -> Strategy:
    """The strategy of this name. Only a model can say what `auto` stands for."""
    if name in _registered:
        return _registered[name][-1]
    if name not in _loaded:
        if name not in _BUILT_IN:
            raise ConfigError(unknown_name("strategy", name, strategy_names()))
        _loaded[name] = getattr(import_module(f"{__name__}.{name}"), _BUILT_IN[name])()
    return _loaded[name]


def register_strategy(name: str, strategy: Strategy) -> Callable[[], None]:
    """Put `strategy` under `name`, over any other. Returns a function that undoes it."""
    if not isinstance(strategy, Strategy):
        raise ConfigError(f"Strategy {name!r} must be an instance of Strategy, not {strategy!r}.")
    if name == "auto":
        raise ConfigError("'auto' stands for the model's own choice. Use another name.")
    _registered.setdefault(name, []).append(strategy)
    pending = [strategy]

    def undo() -> None:
        if pending:
            _registered[name].remove(pending.pop())
            if not _registered[name]:
                del _registered[name]

    return undo
