"""What a crash test or a replay found."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from treadle.concurrency.blocking import run_blocking

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Report:
    """What a crash test or a replay has found."""

    summary: str
    problems: list[str]
    notes: list[str]
    """What was not checked, and what is worth knowing though it is no fault."""

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        text = "\n\n".join([self.summary, *self.problems, *self.notes])
        # Tools' text must not steer the terminal that shows it.
        return "".join(c if c == "\n" or c.isprintable() else repr(c)[1:-1] for c in text)

    def check(self) -> None:
        """Raise `AssertionError` if there is any problem."""
        __tracebackhide__ = True
        if self.problems:
            raise AssertionError(str(self))


def blocking(test: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The same test for sync code, on the loop that `run_sync` uses."""

    @wraps(test)
    def run(*args: P.args, **options: P.kwargs) -> T:
        __tracebackhide__ = True
        return run_blocking(test(*args, **options))

    return run


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
