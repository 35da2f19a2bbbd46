"""`treadle eval`."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from treadle.agent import Agent
from treadle.agent.code import import_or_make
from treadle.cli.options import AgentOptions
from treadle.errors import ConfigError
from treadle.testing import Case, Suite


async def eval(
    target: str,
    /,
    *,
    cases: Path | None = None,
    saved: str | None = None,
    step: int | None = None,
    judge: tuple[str, ...] = (),
    repeat: int | None = None,
    threshold: float | None = None,
    out: Path | None = None,
    resume: bool = False,
    baseline: Path | None = None,
    options: AgentOptions = AgentOptions(),
) -> int:
    """Run a suite, as in `evals.py:suite`, or an agent on a file of cases or a saved session.

    Args:
        cases: A YAML file of cases.
        saved: The session's id or export. No side effect is run.
        step: The first of its replies to write anew.
        judge: What must hold, as the agent's model judges it.
        out: A folder for the report, whose runs --resume keeps.
        baseline: An earlier --out, to compare with.
    """
    if cases and not (saved or judge or step):
        suite = Suite(options.load(target), Case.load(cases))
    elif saved and judge and not cases:
        agent = options.load(target)
        judges = [Agent(agent.current_model, name="judge", instructions=it) for it in judge]
        source = saved if Path(saved).is_file() else agent.session(saved)
        suite = Suite(agent, [Case(saved, checks=judges, saved=source, step=step)])
    elif saved is not None or judge or step is not None or options != AgentOptions():
        raise ConfigError("Give a suite alone, or an agent with --cases, or --saved and --judge.")
    elif not isinstance(suite := import_or_make(target, "a suite"), Suite):
        raise ConfigError(f"{target} is no Suite. Name one, as in evals.py:suite.")
    suite = suite if repeat is None else replace(suite, repeat=repeat)
    suite = suite if threshold is None else replace(suite, threshold=threshold)
    async with suite.agent if isinstance(suite.agent, Agent) else nullcontext():
        print(found := await suite.run(out=out, resume=resume, baseline=baseline, check=False))
    return 0 if found else 1
