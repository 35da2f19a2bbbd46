"""Commands that are running, and the named ones that each session keeps."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from treadle.errors import OutcomeUnknown, ToolError
from treadle.plugins.kit import uninterrupted, unknown_name
from treadle.plugins.shell.output import Output
from treadle.plugins.workspace import Command, Executor
from treadle.tools import Context

_MAX_OUTPUT = 256_000_000
_RUNNING_IN_SESSION, _RUNNING = 8, 256
_FINISHED_IN_SESSION, _FINISHED = 8, 128


class Job:
    """One command, from its start. It may be watched and stopped from any event loop."""

    def __init__(self, executor: Executor, command: Command, seconds: float) -> None:
        self.output = Output(None if command.background else command.context.output)
        self.code: int | None = None
        """`None` unless it came to its own end."""
        self.refused = False
        """The executor has said that it never started."""
        self._verdict = "Stopped"
        self._stopping = False
        self._began = time.monotonic()
        self._ended: float | None = None
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._run(executor, command, seconds))
        self._task.add_done_callback(self._note_end)

    @property
    def running(self) -> bool:
        return self._ended is None and not self._loop.is_closed()

    @property
    def status(self) -> str:
        seconds = f"{(self._ended or time.monotonic()) - self._began:.1f} s"
        return f"Running for {seconds}." if self.running else f"{self._verdict} after {seconds}."

    async def wait(self) -> None:
        """Wait for its end, on its own loop. Cancelling this stops it."""
        try:
            await asyncio.wait([self._task])
        finally:
            await self.stop()

    async def watch(self, seconds: float, until: Callable[[], bool] = bool) -> None:
        deadline = time.monotonic() + seconds
        while self.running and time.monotonic() < deadline and not until():
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        if self.running:
            with suppress(RuntimeError):  # Its loop has closed.
                self._loop.call_soon_threadsafe(self._cancel, "Stopped")
            await uninterrupted(self.watch(15))

    async def _run(self, executor: Executor, command: Command, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._cancel, "Timed out, and was stopped")
        try:
            self.code = await executor.run(command, self._write)
            self._verdict = f"Exit code {self.code}"
        except asyncio.CancelledError:
            pass  # Kept on the task, its traceback would keep the whole turn in memory.
        except ToolError as error:
            self.refused = not isinstance(error, OutcomeUnknown)
            self._verdict = "Failed" if self.refused else "Ended"
            self.output.write(
                (b"\n" if self.output.size else b"") + str(error).encode(errors="replace")
            )
        except Exception as error:
            logging.getLogger("treadle").exception("The executor %r failed", executor)
            self._verdict = f"The executor failed with {type(error).__name__}"
        finally:
            timer.cancel()

    def _write(self, data: bytes) -> None:
        self.output.write(data)
        if self.output.size > _MAX_OUTPUT:
            self._cancel(f"Printed more than {_MAX_OUTPUT // 10**6} MB, and was stopped")

    def _cancel(self, why: str) -> None:
        if not self._stopping and not self._task.done():  # Once, so that it can clean up.
            self._stopping, self._verdict = True, why
            self._task.cancel()

    def _note_end(self, _: object) -> None:
        self._ended = time.monotonic()


class Jobs:
    """Background jobs, oldest first. A session sees only its own."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[object, str], Job] = {}

    def of(self, context: Context) -> dict[str, Job]:
        owner = owner_of(context)
        return {name: job for (whose, name), job in self._jobs.copy().items() if whose == owner}

    def find(self, context: Context, name: str) -> Job:
        if job := self._jobs.get((owner_of(context), name)):
            return job
        problem = unknown_name("job", name[:100], self.of(context))
        raise ToolError(f"{problem} Jobs do not outlast a restart of the agent.")

    def start(self, name: str, executor: Executor, command: Command, seconds: float) -> Job:
        owner, own = owner_of(command.context), self.of(command.context)
        running = [other for other, job in own.items() if job.running]
        if name in running:
            raise ToolError(f"The job {name!r} is still running. Stop it, or use another name.")
        if len(running) >= _RUNNING_IN_SESSION:
            raise ToolError(f"Too many jobs are running. Stop one of: {', '.join(running)}.")
        finished = [key for key, job in self._jobs.copy().items() if not job.running]
        if len(self._jobs) - len(finished) >= _RUNNING:
            raise ToolError("Too many jobs are running on this machine. Try again later.")
        own_finished = [key for key in finished if key[0] == owner]
        for key in (*finished[:-_FINISHED], *own_finished[:-_FINISHED_IN_SESSION], (owner, name)):
            self._jobs.pop(key, None)
        job = self._jobs[owner, name] = Job(executor, command, seconds)
        return job

    async def close(self, context: Context | None = None) -> None:
        """Stop and forget a session's jobs, or all."""
        keys = [key for key in self._jobs.copy() if not context or key[0] == owner_of(context)]
        if jobs := [job for key in keys if (job := self._jobs.pop(key, None))]:
            await asyncio.gather(*(job.stop() for job in jobs))


def owner_of(context: Context) -> object:
    """Equal for the calls that may see each other's jobs."""
    return context.principal and context.principal.id, context.session
