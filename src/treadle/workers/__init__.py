"""Turns that run on other machines. Temporal does the queueing, the heartbeats and the takeover."""

from treadle.errors import needs_extra

with needs_extra("temporal"):
    from treadle.workers.probes import serve_probes
    from treadle.workers.temporal import Temporal
    from treadle.workers.worker import Worker

__all__ = ["Temporal", "Worker", "serve_probes"]
