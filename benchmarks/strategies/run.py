"""Measure how well a model calls tools under each strategy.

    python -m benchmarks.strategies.run --model local: --seed 2027 --count 20

Each outcome is appended to --results as it comes, and a run skips what that file already has.
"""

import argparse
import asyncio
import json
import sys
import time
from functools import partial
from itertools import zip_longest
from pathlib import Path

from rich.console import Console
from rich.progress import track

from benchmarks.strategies import bfcl, report
from benchmarks.strategies.scenarios import SCENARIOS, play
from treadle import Model, ModelError, ProxyTool, TreadleError, Usage, call
from treadle.errors import unknown_name
from treadle.models.strategies import strategy_names

STRATEGIES = ["auto", "native", "nlt", "xml", "natural", "hybrid"]
"""`constrained` is left out because it is what `auto` means on the embedded model."""
SCENARIO_CAP_FACTOR = 3
"""A reply in a scenario may hold a whole file."""


async def ask(item, model, strategy):
    tools = [ProxyTool(tool.name, tool.description, tool.parameters) for tool in item.tools]
    try:
        reply = await call([*tools, *item.messages], model, strategy=strategy)
    except ModelError as error:
        if error.status != 400:
            raise
        # The server refuses this very request, so asking again would never get past it.
        print(f"{item.id} fails under {strategy}: {error}", file=sys.stderr)
        return {"passed": [False], "error": error.message}, Usage()
    calls = [[made.name, made.arguments] for made in reply.tool_calls]
    return {"passed": [item.passes(reply.tool_calls)], "calls": calls}, reply.usage


def plan(options, model):
    """Each piece of work as (what names its result, a function that does it)."""
    folder = (options.data or bfcl.fetch()) if options.count and options.categories else None
    samples = [
        [(kind, item) for item in bfcl.sample(folder, kind, options.seed, options.count)]
        for kind in (options.categories if folder else ())
    ]
    # Categories take turns, so that a run that is stopped early is still balanced.
    items = [pair for turn in zip_longest(*samples) for pair in turn if pair]
    label = options.label or model.name or options.model
    for strategy in options.strategies:
        key = partial(report.Key, label, options.max_tokens, strategy)
        for kind, item in items:
            yield key(kind, item.id), partial(ask, item, model, strategy)
        roomy = model.replace(max_tokens=options.max_tokens * SCENARIO_CAP_FACTOR)
        for name in options.scenarios:
            yield key("scenarios", name), partial(play, SCENARIOS[name], roomy, strategy)


async def measure(options):
    model = Model(options.model, base_url=options.base_url, max_tokens=options.max_tokens)
    work = dict(plan(options, model))
    done = {record.key for record in report.load(options.results)}
    to_do = [key for key in work if key not in done]
    try:
        if to_do:  # Loading a model is not charged to the first item.
            await call("Hello", model, max_tokens=1)
        for key in track(to_do, "Measuring", console=Console(stderr=True), refresh_per_second=1):
            start = time.perf_counter()
            outcome, usage = await work[key]()
            outcome |= {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
            outcome |= {"seconds": round(time.perf_counter() - start, 2)}
            with options.results.open("a", encoding="utf-8") as file:
                file.write(json.dumps(key._asdict() | outcome) + "\n")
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
    add("--categories", nargs="*", default=list(bfcl.CATEGORIES), choices=bfcl.CATEGORIES)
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
