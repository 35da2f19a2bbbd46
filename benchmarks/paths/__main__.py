"""Client CPU on every path, at a usual size and at ten times that. See docs/paths.md."""

import argparse
import json
import platform
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from benchmarks.paths.catalogue import CASES
from benchmarks.paths.isolation import child, provider, show
from benchmarks.paths.peers import PEERS

HEADER = "| Path | Usual size | ms | At 10x | Growth | Best peer | ms | At 10x | Cheaper by |"


def measure(names, peers_python, repeats, tiny):
    """Yield each path's sizes and, for each runtime, its milliseconds at those sizes."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        urls = stack.enter_context(provider(folder))

        @cache
        def postgres():
            from tests.support.postgres import Postgres

            return stack.enter_context(Postgres())

        def service(name):
            if name == "command/worker":
                from tests.support.temporal import TemporalServer

                return stack.enter_context(TemporalServer()).address
            return postgres().schema() if "postgres" in name else None

        def start(runtime):
            python = peers_python if runtime in PEERS else sys.executable
            return child(folder, "timing", runtime, *urls, python=python)

        @cache
        def lasting(runtime):
            return stack.enter_context(start(runtime))

        def ask(runtime, name, size):
            # A large log leaves the heap scattered, which would double the cost of the next.
            alone = name.startswith("log/") and not tiny
            with start(runtime) if alone else nullcontext(lasting(runtime)) as timing:
                print(json.dumps([name, size, repeats, service(name)]), file=timing.stdin)
                timing.stdin.flush()
                return json.loads(timing.stdout.readline())

        for name in names:
            case = CASES[name]
            sizes = [case.usual // 10 + 1] if tiny else sorted({case.usual, case.usual * 10})
            runtimes = ["treadle", *(PEERS if peers_python and case.is_shared else ())]
            # In turn, so that a busy machine weighs on all alike.
            columns = [[ask(runtime, name, size) for runtime in runtimes] for size in sizes]
            figures = dict(zip(runtimes, zip(*columns, strict=True), strict=True))
            yield name, {"sizes": sizes, "unit": case.unit, "ms": figures}


def row(name, result):
    own = result["ms"]["treadle"]
    timed = {k: v for k, v in result["ms"].items() if all(isinstance(ms, float) for ms in v)}
    cells = [name, f"{result['sizes'][0]:,} {result['unit']}" if result["unit"] else ""]
    cells += map(show, own)
    if timed.pop("treadle", None) and len(own) == 2:
        cells.append(f"{own[1] / own[0]:.1f}x")
        if timed:
            best = [min((ms[at], peer) for peer, ms in timed.items()) for at in (0, 1)]
            cells.append(", ".join(dict.fromkeys(peer for _, peer in best)))
            cells += (show(ms) for ms, _ in best)
            cells.append(", ".join(f"{best[at][0] / own[at]:.1f}x" for at in (0, 1)))
    return f"| {' | '.join(cells + [''] * (HEADER.count('|') - 1 - len(cells)))} |"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paths", description=__doc__)
    parser.add_argument("--only", default="", help="parts of names, or globs, comma-separated")
    parser.add_argument("--peers", type=Path, help="a Python that has requirements.txt installed")
    parser.add_argument("--repeat", type=int, default=10, help="the most repeats of a path")
    parser.add_argument("--tiny", action="store_true", help="only a tenth of the usual size")
    parser.add_argument("--json", type=Path, help="write the JSON here instead of printing it")
    options = parser.parse_args(arguments)
    names = [n for n in CASES if any(fnmatch(n, f"*{part}*") for part in options.only.split(","))]
    if not names:
        parser.error(f"No such path. Choose from: {', '.join(CASES)}")

    print(HEADER, "| --- " * (HEADER.count("|") - 1) + "|", sep="\n")
    results, peers = {}, options.peers and options.peers.absolute()
    for name, result in measure(names, peers, options.repeat, options.tiny):
        results[name] = result
        print(row(name, result), flush=True)
    document = json.dumps({"python": platform.python_version(), "paths": results})
    if options.json:
        options.json.write_text(document + "\n")
    else:
        print(f"\n{document}")
    figures = (ms for result in results.values() for row in result["ms"].values() for ms in row)
    return int(any(isinstance(ms, str) for ms in figures))


if __name__ == "__main__":
    sys.exit(main())
