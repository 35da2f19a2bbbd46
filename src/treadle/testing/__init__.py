"""Test an agent with no key and no network.

pytest imports this package in every run, so its names are loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.models import ScriptedModel
    from treadle.testing.cases import Case, Run
    from treadle.testing.crashes import crash_test, crash_test_sync
    from treadle.testing.evaluation import Evaluation
    from treadle.testing.fakes import FakeModels, RecordedCall, fake_models
    from treadle.testing.replays import replay, replay_sync
    from treadle.testing.report import Report
    from treadle.testing.scripts import tool_call
    from treadle.testing.suites import Suite
else:
    _KIT = ("scripts", "report", "fakes", "evaluation", "crashes", "replays", "suites")

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'treadle.testing' has no attribute {name!r}")
        homes = map(import_module, ["treadle.models", *(f"{__name__}.{it}" for it in _KIT)])
        return next(getattr(home, name) for home in homes if hasattr(home, name))


__all__ = [
    "Case",
    "Evaluation",
    "FakeModels",
    "RecordedCall",
    "Report",
    "Run",
    "ScriptedModel",
    "Suite",
    "crash_test",
    "crash_test_sync",
    "fake_models",
    "replay",
    "replay_sync",
    "tool_call",
]
