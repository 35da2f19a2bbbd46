"""Test an agent with no key and no network.

pytest imports this package in every run, so its names are loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.models import ScriptedModel
    from treadle.testing.crashes import crash_test, crash_test_sync
    from treadle.testing.fakes import FakeModels, RecordedCall, fake_models
    from treadle.testing.replays import replay, replay_sync
    from treadle.testing.report import Report
    from treadle.testing.scripts import tool_call
else:
    _HOMES = {
        "FakeModels": "testing.fakes",
        "RecordedCall": "testing.fakes",
        "Report": "testing.report",
        "ScriptedModel": "models",
        "crash_test": "testing.crashes",
        "crash_test_sync": "testing.crashes",
        "fake_models": "testing.fakes",
        "replay": "testing.replays",
        "replay_sync": "testing.replays",
        "tool_call": "testing.scripts",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'treadle.testing' has no attribute {name!r}")
        return getattr(import_module(f"treadle.{_HOMES[name]}"), name)


__all__ = [
    "FakeModels",
    "RecordedCall",
    "Report",
    "ScriptedModel",
    "crash_test",
    "crash_test_sync",
    "fake_models",
    "replay",
    "replay_sync",
    "tool_call",
]
