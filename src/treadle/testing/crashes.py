"""`crash_test`: a crash at every boundary of the log, and a failure after every effect."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from treadle.agent import Agent
from treadle.errors import ConfigError
from treadle.models.adapter import intercept
from treadle.runtime import Approver
from treadle.testing.crashing_store import Boundary
from treadle.testing.fakes import fake_models
from treadle.testing.replaying_model import ReplayingModel, reword
from treadle.testing.report import Report, blocking, counted
from treadle.testing.scripts import Script
from treadle.testing.trials import TOTAL, Scenario, Tally, Trial
from treadle.tools import Tool
from treadle.types import Principal

_SHOWN = 3
_RESET = "Pass reset=, a function that puts the world back as it was."


async def crash_test(
    agent: Agent[Any] | Callable[[], Agent[Any]],
    script: Script = (),
    *,
    prompt: Any = "Go ahead.",
    then: Sequence[Any] = (),
    signals: dict[str, Any] | Sequence[tuple[str, Any]] = (),
    effects: Callable[[], Any] | None = None,
    reset: Callable[[], Any] | None = None,
    approver: Approver | None = None,
    principal: Principal | None = None,
    deps: Any = None,
    timeout: float = 30,
    check: bool = True,
) -> Report:
    """Crash a conversation before and after each append; resume it, or send a new message.

    Then have each side-effect tool fail after its effect, and the model try again.

    THE AGENT'S TOOLS REALLY RUN, dozens of times, so point them at fakes. Its store is not used.

    Args:
        agent: The agent, or a function that makes one, so that a crash loses its memory too.
        script: The models' replies in a run with no crash, as for `fake_models`.
        prompt: The user's message, or a workflow's input.
        then: The user's later messages.
        signals: A workflow's, as names and payloads. Each is sent when the run waits for it.
        effects: Returns what the tools have done so far: a count, a list, or a dict of numbers.
        reset: Puts the world back, before each run.
        approver: Decides each request, and returns the answer to a workflow's question. By default
            the agent's decides, or else all are approved.
        timeout: Seconds after which a run is stuck.
        check: Raise `AssertionError` if there is a problem.
    """
    __tracebackhide__ = True
    if not isinstance(then, list | tuple):
        raise ConfigError(f"`then` takes a list of messages, not {then!r:.80}.")
    for name, given in (("effects", effects), ("reset", reset)):
        if not (given is None or callable(given)):
            raise ConfigError(f"`{name}` takes a function, such as lambda: ..., not {given!r:.80}.")
    with fake_models(script) as fakes, intercept(model := ReplayingModel(fakes)):
        sent = list(signals.items() if isinstance(signals, dict) else signals)
        scenario = Scenario(
            agent, model, [prompt, *then], sent, effects, reset, approver, principal, deps, timeout
        )
        clean = await _clean_run(scenario)
        fakes.check()
        model.script = None
        expected = _expectation(scenario, clean, await _clean_run(scenario))
        trials = []
        for trial in _trials(scenario, clean):
            trials.append(await trial.run())
            if trial.timed_out:
                break  # Each further one might take as long.
    report = _report(trials, clean, expected)
    if check:
        report.check()
    return report


crash_test_sync = blocking(crash_test)


def _trials(scenario: Scenario, clean: Trial) -> Iterator[Trial]:
    appends = range(1, clean.appends + 1)
    for append, written, resumed in product(appends, (False, True), (True, False)):
        if resumed or not clean.is_workflow:  # A workflow takes no new message.
            yield Trial(scenario, Boundary(append, written), resumed)
    for effect, call in enumerate(clean.acted, 1):
        yield Trial(scenario, failing=effect)
        if reword(call.arguments) != call.arguments and not clean.is_workflow:
            yield Trial(scenario, failing=effect, reworded=True)


async def _clean_run(scenario: Scenario) -> Trial:
    trial = await Trial(scenario).run()
    if trial.timed_out:
        raise ConfigError(f"A run with no crash took over {scenario.timeout} s. Raise timeout.")
    if trial.error:
        raise trial.error
    invalid = [result for result in trial.results if result.outcome == "invalid"]
    if invalid and not trial.entered:  # A typing mistake would make a test that cannot fail.
        raise ConfigError(f"No tool ran. The script's call is invalid: {invalid[0].text}")
    return trial


class _Expected:
    """The effects of a whole run, as two clean runs agree on them."""

    def __init__(self, first: Tally, second: Tally) -> None:
        self.only_counted = first != second
        """They hold something new each time, such as an id."""
        self.effects = _total(first) if self.only_counted else first
        if _total(first) != _total(second):
            raise ConfigError(
                f"Two runs with no crash had different effects: {first}, then {second}. {_RESET}"
            )

    def problems(self, found: Tally, *, whole: bool) -> list[str]:
        """Unless the run was `whole`, it may have done less, or stopped at a state in between."""
        found, expected = _total(found) if self.only_counted else found, self.effects
        grown = _total(found)[TOTAL] > _total(expected)[TOTAL]
        problems = []
        for key in {**expected, **found}:
            got, due = found.get(key, 0), expected.get(key, 0)
            if abs(got) > abs(due) and (due or whole or grown):
                kind = "Repeated" if due else "Unexpected"
            elif whole and got != due:
                kind = "Lost"
            else:
                continue
            problems.append(f"{kind} effect: {key:.200} came to {got}, and to {due} with no crash.")
        return problems


def _total(effects: Tally) -> Tally:
    return {TOTAL: sum(map(abs, effects.values()))}


def _expectation(scenario: Scenario, clean: Trial, again: Trial) -> _Expected | None:
    """Runs that differ with no crash, or that find their work done, could prove nothing."""
    if _outcomes(again) != _outcomes(clean):
        raise ConfigError(f"In a second run with no crash, {_surprises(again, clean)}. {_RESET}")
    if not scenario.effects:
        return None
    acted = any(not clean.tools[id].read_only for id in clean.returned)
    if acted and not (clean.effects or scenario.reset):
        raise ConfigError(f"Tools ran, and `effects` saw nothing new. {_RESET}")
    return _Expected(clean.effects, again.effects)


def _report(trials: list[Trial], clean: Trial, expected: _Expected | None) -> Report:
    places: dict[str, list[str]] = {}
    for trial in trials:
        for problem in _problems(trial, clean, expected):
            places.setdefault(problem, []).append(f"\n  {trial.fault}")
    problems = [
        problem + "".join(at[:_SHOWN]) + f"\n  and {len(at) - _SHOWN} more" * (len(at) > _SHOWN)
        for problem, at in places.items()
    ]
    failures = sum(bool(trial.failing and trial.fault) for trial in trials)
    crashes = sum(bool(trial.fault) for trial in trials) - failures
    summary = f"{crashes} crashes, around {clean.appends} appends, and "
    summary += (
        f"{counted(failures, 'failure')} after an effect: {counted(len(problems), 'problem')}."
    )
    return Report(summary, problems, list(_notes(trials, clean, expected)))


def _problems(trial: Trial, clean: Trial, expected: _Expected | None) -> Iterator[str]:
    if trial.timed_out:
        yield "Stuck session: it did not finish within the time-out, so the test stopped there."
    elif trial.error:
        yield f"Stuck session: it failed with {type(trial.error).__name__}: {trial.error}"
    if name := trial.rewording_passed:
        yield (
            f"Reworded repeat: {name} would run again unasked, since only free text names its "
            "effect. Give it a required id or `approval`, and keep such text out of `once_per`."
        )
    doubtful = trial.failing or any(result.outcome == "unknown" for result in trial.results)
    whole = trial.resumed and not (doubtful or trial.timed_out or trial.error)
    if whole and _outcomes(trial) != _outcomes(clean):
        yield f"Changed result: {_surprises(trial, clean)}, unlike in a run with no crash."
    if expected:
        causes = "".join(dict.fromkeys(f" {_ran_again(tool)}" for tool in trial.repeated))
        for problem in expected.problems(trial.effects, whole=whole):
            yield problem + causes
    for id, times in trial.returned.items():
        tool = trial.tools[id]
        if times > 1 and not (expected or tool.read_only or tool.idempotent):
            yield f"Repeated call: {_ran_again(tool)} Its first run had finished."
    ran = {clean.tools[id].name for id in clean.returned}
    for result in trial.results:
        if result.outcome == "ok" and result.name in ran and result.call_id not in trial.tools:
            yield (
                f"Lost call: {result.name} never ran, yet its reconcile reported a result. "
                "If it found the effect of an earlier run, pass reset=."
            )


def _notes(trials: list[Trial], clean: Trial, expected: _Expected | None) -> Iterator[str]:
    if not expected:
        yield "Effects were NOT checked: pass effects=, a function that counts or lists them."
        trusted = (it for trial in trials for it in trial.repeated if it.read_only or it.idempotent)
        yield from dict.fromkeys(f"Taken on trust: {_ran_again(tool)}" for tool in trusted)
    elif not expected.effects:
        yield "A run with no crash had no effects. If it should have, `effects` does not see them."
    elif expected.only_counted:
        yield "Effects differ from run to run, as ids do, so only their number was compared."
    if clean.left_waiting:
        yield f"No signal {clean.left_waiting!r} came, so the rest was NOT checked. Pass signals=."
    if failed := [result for result in clean.results if result.is_error]:
        yield f"Even with no crash, {failed[0].name} ended as {failed[0].outcome}: {failed[0].text}"
    unknown = {it.name for trial in trials for it in trial.results if it.outcome == "unknown"}
    if names := sorted(unknown & {clean.tools[id].name for id in clean.entered}):
        yield (
            f"A crash can leave the outcome of {', '.join(names)} unknown, for a person to settle. "
            "With `reconcile` or `idempotent`, the agent recovers alone."
        )


def _ran_again(tool: Tool) -> str:
    if tool.read_only or tool.idempotent:
        why = f"it is declared {'read_only' if tool.read_only else 'idempotent'}"
        return f"{tool.name} ran again, because {why}."
    return f"{tool.name} ran again{', because its reconcile said NOT_DONE' * bool(tool.reconcile)}."


def _outcomes(trial: Trial) -> Counter[tuple[str, str]]:
    """After a crash, a workflow itself makes a step again that had no effect."""
    again = ("not_run", "interrupted") if trial.is_workflow else ()
    return Counter((it.name, it.outcome) for it in trial.results if it.outcome not in again)


def _surprises(trial: Trial, clean: Trial) -> str:
    new = _outcomes(trial) - _outcomes(clean)
    texts = {(it.name, str(it.outcome)): it.text for it in trial.results}
    said = [f"{name} ended as {outcome} ({texts[name, outcome]:.200})" for name, outcome in new]
    missing = [f"{name} was not called" for name, _ in _outcomes(clean) - _outcomes(trial)]
    return "; ".join(said or missing)
