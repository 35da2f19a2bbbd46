"""All that Temporal knows of a session: its id, and when someone should look at it.

Running workflows are replayed against this code, so a change to the order of its steps needs
`workflow.patched`.
"""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY = "treadle.work"
HEARTBEAT_TIMEOUT = timedelta(seconds=6)
MAX_HISTORY = 500
_RETRIES = RetryPolicy(timedelta(seconds=0.5), 1.5, maximum_interval=timedelta(seconds=10))


@workflow.defn(name="treadle.session", sandboxed=False)
class SessionWorkflow:
    """It lasts while there is work or a timer, so an idle session has none."""

    def __init__(self) -> None:
        self._wanted = True

    @workflow.signal
    def wake(self) -> None:
        self._wanted = True

    @workflow.run
    async def run(self, session: str) -> None:
        # Temporal refuses to end a workflow that has an unseen signal, so no wake-up is lost.
        while True:
            self._wanted = False
            work = workflow.start_activity(
                ACTIVITY,
                session,
                start_to_close_timeout=timedelta(days=7),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRIES,
            )
            await workflow.wait_condition(lambda: work.done() or _is_long())  # noqa: B023
            if work.done() and not self._wanted and (wait := work.result()):
                if wait is True:
                    return
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._wanted, timeout=wait)
            if _is_long():  # A turn that is running goes on, and the next activity stands by.
                workflow.continue_as_new(session)


def _is_long() -> bool:
    return workflow.info().get_current_history_length() > MAX_HISTORY
