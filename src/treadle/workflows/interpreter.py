"""One script in a process of its own, which can do nothing but compute and ask for calls."""

import builtins
import os
import signal
import sysconfig
from collections.abc import Iterable, Set
from contextlib import ExitStack, suppress
from threading import Lock
from typing import Any

from treadle.errors import ToolError, needs_extra
from treadle.tools.plain import Walk

with needs_extra("code"):
    import pydantic_monty as monty

# Monty finds its program through sysconfig, whose first use is not safe from two threads.
sysconfig.get_paths()

# As coroutines of the script's own, calls begin only when they are awaited.
_FUNCTION = "async def {0}(*args, **kwargs): return await __ask__({0!r}, args, kwargs)\n"
# At the top level, Monty reads `[id for id in ids]` as the built-in, unless a global has that name.
_GLOBAL = "try: {0} = {0}\nexcept NameError: pass\n"
_BUILT_IN = {it for it in dir(builtins) if it[0].islower()} - {"super"}


class Interpreter:
    """Its methods block. Monty's async interface can abort a process that is exiting."""

    def __init__(self, max_output: int) -> None:
        self.asked: dict[int, Any] = {}
        """The function, `args` and `kwargs` of each call that the script awaits, in order."""
        self.value: Any = None
        self.printed = monty.CollectString(max_output)
        self._resources, self._busy = ExitStack(), Lock()

    def open(
        self, functions: Iterable[str], words: Set[str], timeout: float, **options: Any
    ) -> None:
        """`words` are those of the script. `options` are Monty's."""
        pool = self._resources.enter_context(monty.Monty(max_processes=1, request_timeout=timeout))
        session = pool.checkout(type_check=True, type_check_format="concise", **options)
        self._session = self._resources.enter_context(session)
        self._pid = session.worker_pid
        prelude = [
            *map(_GLOBAL.format, sorted(words & _BUILT_IN)),
            *map(_FUNCTION.format, functions),
        ]
        session.feed_run("".join(prelude) + "ToolError = RuntimeError", skip_type_check=True)

    def advance(self, given: Any) -> None:
        """Give it its code, or later the answers by id. It runs until it ends or must wait."""
        with self._busy:
            try:
                self._settle(
                    self._session.feed_start(given, print_callback=self.printed)
                    if isinstance(given, str)
                    else self._stop.resume(given)
                )
            except (monty.MontyTypingError, monty.MontyRuntimeError) as error:
                raise ToolError(error.display()) from None
            except monty.MontyError as error:
                raise ToolError(str(error)) from None

    def close(self) -> None:
        if self._busy.locked() and self._pid:  # It has been cancelled while it computes.
            with suppress(OSError):
                os.kill(self._pid, signal.SIGTERM)
        with self._busy:
            self._resources.close()

    def _settle(self, stop: monty.SyncSnapshot) -> None:
        while not isinstance(stop, monty.FutureSnapshot | monty.MontyComplete):
            if isinstance(stop, monty.FunctionSnapshot) and stop.function_name == "__ask__":
                self.asked[stop.call_id] = _Plain().visit(stop.args)
                stop = stop.resume({"future": ...})
            else:
                stop = stop.resume_auto()  # It has been given nothing, so this refuses.
        if isinstance(stop, monty.MontyComplete):
            self.asked, self.value = {}, _Plain().visit(stop.output)
        else:
            self.asked = {id: self.asked[id] for id in sorted(stop.pending_call_ids)}
            self._stop = stop


class _Plain(Walk):
    def visit(self, value: Any) -> Any:
        if type(value) is str:  # One long string, held many times, is small only in the script.
            self._grow(len(value) // 16)
        return super().visit(value)

    def simpler(self, value: Any) -> Any:
        is_instance = isinstance(value, monty.MontyClassProxy)
        return value.attributes if is_instance else super().simpler(value)
