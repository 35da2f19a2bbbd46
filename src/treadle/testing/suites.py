"""`Suite`: running cases side by side and repeatedly, and going on after an interruption."""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import msgspec

from treadle.agent import Agent
from treadle.agent.failures import own_lines, users_code
from treadle.concurrency.callbacks import resolved
from treadle.errors import Blocked, ConfigError, ContextOverflow, LimitReached
from treadle.testing.cases import Case, Run
from treadle.testing.evaluation import Evaluation, Outcome
from treadle.testing.report import blocking
from treadle.types.data import encodable
from treadle.types.reply import total_cost


@dataclass(frozen=True)
class Suite:
    """An agent and its cases. ITS TOOLS REALLY RUN, except in a case with `saved`."""

    agent: Agent[Any] | Callable[[Any], Agent[Any]]
    cases: Sequence[Case]
    _: KW_ONLY
    setup: Callable[[Case], Any] | None = None
    """Makes each run's world: the agent's `deps`, or what the function in its place is given."""
    repeat: int = 1
    concurrency: int = 4
    threshold: float = 1.0

    def __post_init__(self) -> None:
        if min(self.repeat, self.concurrency) < 1 or not 0 <= self.threshold <= 1:
            raise ConfigError("`repeat` and `concurrency` are 1 or more; `threshold` is 0 to 1.")
        if not 0 < len(self.cases) == len({it.name for it in self.cases if it.checks or it.judge}):
            raise ConfigError("A suite needs cases, each with `checks` and a name of its own.")

    async def run(
        self, *, out: Any = None, resume: bool = False, baseline: Any = None, check: bool = True
    ) -> Evaluation:
        """Report to the folder `out`, whose runs `resume` keeps. `baseline` is an earlier one."""
        __tracebackhide__ = True
        with users_code("Cannot read the baseline"):
            earlier = json.loads(Path(baseline, "report.json").read_bytes()) if baseline else {}
        plan = {(case.name, n): case for n in range(1, self.repeat + 1) for case in self.cases}
        done = _begin(Path(out), resume, plan) if out else {}
        slots = asyncio.Semaphore(self.concurrency)

        async def run(name: str, number: int) -> None:
            async with slots:
                done[name, number] = outcome = await self._run(Run(plan[name, number]), number)
            with open(Path(out, "runs.jsonl") if out else os.devnull, "ab") as journal:
                journal.write(msgspec.json.encode(outcome) + b"\n")
            verdict = "failed" if outcome.problems else "passed"
            print(f"{len(done)}/{len(plan)} {name!r} {verdict}", file=sys.stderr)

        async with asyncio.TaskGroup() as runs:
            for key in [key for key in plan if key not in done]:
                runs.create_task(run(*key))
        found = Evaluation([done[key] for key in plan], self.threshold, earlier.get("cases", {}))
        if out:
            found.write(Path(out))
        if check and not found:
            raise AssertionError(str(found))
        return found

    run_sync = blocking(run)

    async def _run(self, run: Run, number: int) -> Outcome:
        checks, error, agent = [], "", self.agent
        try:
            async with AsyncExitStack() as stack:
                run.world = await resolved(self.setup(run.case)) if self.setup else None
                if isinstance(run.world, AbstractAsyncContextManager):
                    run.world = await stack.enter_async_context(run.world)
                if not isinstance(agent, Agent):
                    agent = await stack.enter_async_context(agent(run.world))
                await run.converse(agent, run.world if agent is self.agent else None)
                rule, judges = run.case.judge, list[Agent[Any]]()
                if rule:
                    judges.append(Agent(agent.current_model, name="judge", instructions=rule))
                for check in (*run.case.checks, *judges):
                    name = getattr(check, "name", None) or getattr(check, "__name__", "check")
                    checks.append((name, encodable(await run.problem(check))))
        except (LimitReached, ContextOverflow, Blocked) as failure:  # These are the agent's doing.
            checks.append((type(failure).__name__, repr(failure)))
        except Exception as failure:
            error = encodable(own_lines(failure) or repr(failure))
        costs = total_cost(run.charges + run.judging), total_cost(run.judging)
        return Outcome(run.case.name, number, checks, error, run.steps, *costs, run.transcript)


def _begin(folder: Path, resume: bool, plan: Any) -> dict[tuple[str, int], Outcome]:
    """The runs to keep. One that ended in an error, such as an outage, is run again."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "runs.jsonl").open("a+b") as journal:
        if journal.tell() and not (resume or (folder / "report.json").exists()):
            raise ConfigError(f"This was interrupted. Resume it, or delete {journal.name}.")
        journal.seek(0)
        lines = [line for line in journal if resume and line.endswith(b"\n")]
        journal.truncate(sum(map(len, lines)))  # A crash may have cut the last line short.
    (folder / "report.json").unlink(missing_ok=True)
    runs = (msgspec.json.decode(line, type=Outcome) for line in lines)
    return {key: it for it in runs if (key := (it.case, it.number)) in plan and not it.error}
