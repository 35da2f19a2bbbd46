"""Replay each conversation as a case, and compare its verdict with the recorded one."""

from functools import partial

from benchmarks.tau import provider
from tests.support.server import Server
from treadle.testing import Case, Evaluation, Suite


async def measure(airline, numbers):
    """The figures, and what is wrong."""
    same_results = []

    def solved(run):
        number, data = run.world
        recorded = [it["content"] for it in airline.messages(number, "tool")]
        same_results.extend(it.result == text for it, text in zip(run.calls, recorded, strict=True))
        replies = [step.reply for result in run.results for step in result.steps]
        return airline.verdict(number, data, [it.text for it in replies if not it.tool_calls])

    def agent(world):
        number, data = world
        return airline.agent(number, server.url, partial(airline.invoke, data))

    cases = [Case(str(n), airline.prompts(n), [solved], max_turns=30) for n in numbers]
    suite = Suite(agent, cases, setup=lambda case: (int(case.name), airline.database()))
    async with Server(default=partial(provider.reply, airline)) as server:
        outcomes = (await suite.run(check=False)).outcomes

    problems, stopped, matches = [*server.refused], [], 0
    for number, outcome in zip(numbers, outcomes, strict=True):
        recording = airline.recordings[number]
        matches += (same := (not outcome.problems) == bool(recording["reward"]))
        if outcome.error or not same:
            problems.append(f"Conversation {number}: {outcome.problems or 'passed, but had not'}")
        stopped += [f"{number} ({name})" for name, _ in outcome.checks if name != "solved"]
        outcome.case = str(recording["task_id"])  # So pass^k is over the trials of each task.
    extended = provider.extensions(server.requests)
    problems += [] if all(extended) else ["A request does not extend the one before."]
    figures = {
        "Verdicts as recorded": f"{matches} of {len(outcomes)}",
        "Passes": sum(not outcome.problems for outcome in outcomes),
        "pass^k": {k: round(it, 3) for k, it in Evaluation(outcomes, 0, {}).pass_k.items()},
        "Follow-up requests that extend the one before": f"{sum(extended)} of {len(extended)}",
        "Tool results as recorded": f"{sum(same_results)} of {len(same_results)}",
        "Stopped early": ", ".join(stopped) or "none",
    }
    return figures, problems
