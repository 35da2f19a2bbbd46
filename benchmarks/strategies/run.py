"""Measure how well a model calls tools under each strategy.

    python -m benchmarks.strategies.run --model local: --seed 2027 --count 20

Each outcome is appended to --results as it comes, and a run skips what that file already has.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace

from benchmarks.strategies import bfcl, everyday, report
from benchmarks.strategies.scenarios import SCENARIOS, Play
from treadle import Blocked, ContextOverflow, LimitReached, Model, TreadleError, Usage, call
from treadle.errors import unknown_name
from treadle.models.strategies import strategy_names
from treadle.testing import Case, Suite

STRATEGIES = ["auto", "native", "nlt", "xml", "natural", "hybrid"]
"""`constrained` is left out because it is what `auto` means on the embedded model."""
SCENARIO_CAP_FACTOR = 3
"""A reply in a scenario may hold a whole file."""
ALLOWED = (Blocked, ContextOverflow, LimitReached)
"""What a model did before its turn ended with one of these still counts."""


def sample(options, category):
    if category in everyday.SETS:
        return everyday.SETS[category]
    if not options.count:
        return []
    return bfcl.sample(options.data or bfcl.fetch(), category, options.seed, options.count)


def plan(options, model):
    """Each piece of work as (what names its result, (what makes its world, its model))."""
    samples = [[(kind, item) for item in sample(options, kind)] for kind in options.categories]
    # Categories take turns, so that a run that is stopped early is still balanced.
    items = [pair for turn in zip_longest(*samples) for pair in turn if pair]
    label = options.label or model.name or options.model
    for strategy in options.strategies:
        key = partial(report.Key, label, options.max_tokens, strategy)
        for kind, item in items:
            yield key(kind, item.id), (partial(bfcl.Question, item), model)
        roomy = model.replace(max_tokens=options.max_tokens * SCENARIO_CAP_FACTOR)
        for name in options.scenarios:
            yield key("scenarios", name), (partial(Play, SCENARIOS[name]), roomy)


def suite(work, results):
    """A case for each piece of work. Its check adds a row to the file of results."""
    keys, started = {" ".join(map(str, key)): key for key in work}, {}

    @asynccontextmanager
    async def setup(case):
        make, model = work[key := keys[case.name]]
        with tempfile.TemporaryDirectory() as folder:
            started[key] = time.perf_counter()
            yield SimpleNamespace(key=key, model=model, task=make(Path(folder)))

    def marked(run):
        key, row = run.world.key, run.world.task.marks(run)
        usage = sum((result.usage for result in run.results), Usage())
        row |= {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        row |= {"seconds": round(time.perf_counter() - started[key], 2)}
        with results.open("a", encoding="utf-8") as file:
            file.write(json.dumps(key._asdict() | row) + "\n")
        return all(row["passed"])

    return Suite(
        lambda world: world.task.agent(world.model, world.key.strategy),
        [
            Case(it, lambda run: run.world.task.say(run), [marked], allowed_errors=ALLOWED)
            for it in keys
        ],
        setup=setup,
        concurrency=1,  # Each is timed.
        threshold=0,
    )


async def measure(options):
    model = Model(options.model, base_url=options.base_url, max_tokens=options.max_tokens)
    work = dict(plan(options, model))
    done = {record.key for record in report.load(options.results)}
    try:
        if to_do := {key: work[key] for key in work if key not in done}:
            await call("Hello", model, max_tokens=1)  # Loading it is not charged to the first item.
            evaluation = await suite(to_do, options.results).run()
            if errors := dict.fromkeys(it.error for it in evaluation.outcomes if it.error):
                raise TreadleError("\n".join(errors))
    finally:
        await model.aclose()
    return [record for record in report.load(options.results) if record.key in work]


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="local:")
    add("--base-url")
    add("--label", help="the model's name in the results, such as with its size")
    add("--strategies", nargs="+", default=STRATEGIES)
    add("--categories", nargs="*", default=list(bfcl.CATEGORIES), choices=report.CATEGORIES)
    add("--scenarios", nargs="*", default=list(SCENARIOS), choices=SCENARIOS)
    add("--seed", type=int, default=0, help="chooses the BFCL items")
    add("--count", type=int, default=20, help="BFCL items in each category")
    add("--max-tokens", type=int, default=200, help="the cap on a reply; raise it for reasoning")
    add("--data", type=Path, help="a folder of BFCL's files, in place of fetching them")
    add("--results", type=Path, default=Path("strategies.jsonl"))
    add("--chart", type=Path, default=Path("strategies.svg"))
    options = parser.parse_args(arguments)
    for name in set(options.strategies) - set(strategy_names()):
        parser.error(unknown_name("strategy", name, strategy_names()))
    if options.count < 0:
        parser.error("--count cannot be negative")
    return options


def main(arguments=None):
    options = parse(arguments)
    try:
        records = asyncio.run(measure(options))
    except TreadleError as error:
        sys.exit(f"{error}\nWhat was measured is in {options.results}. Run again to go on.")
    report.publish(records, options.chart)


if __name__ == "__main__":
    main()
