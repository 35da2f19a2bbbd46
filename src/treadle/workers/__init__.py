"""Processes that run turns for others. They find the work in the store, or through Temporal."""

from typing import TYPE_CHECKING

from treadle.errors import needs_extra
from treadle.workers.probes import serve_probes
from treadle.workers.worker import Worker

__all__ = ["Temporal", "Worker", "serve_probes"]

if TYPE_CHECKING:
    from treadle.workers.temporal import Temporal
else:

    def __getattr__(name: str) -> object:
        if name != "Temporal":
            raise AttributeError(f"module 'treadle.workers' has no attribute {name!r}")
        with needs_extra("temporal"):
            from treadle.workers.temporal import Temporal
        return Temporal
