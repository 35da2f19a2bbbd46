"""Run a cluster on loopback: PostgreSQL, Temporal's development server and Treadle's workers."""

import argparse
import asyncio
import json
import os
import signal
import sys

from benchmarks.cluster.check import WORKLOADS, check
from benchmarks.cluster.processes import Cluster
from benchmarks.cluster.throughput import throughput


async def up(cluster, options):
    cwd = cluster.folder if options.agent == "echo" else None  # It writes files where it runs.
    workers = await cluster.workers(2, options.agent, cwd)
    web = await cluster.start("serve", options.agent, cwd=cwd)
    print(f"PostgreSQL  {cluster.postgres.port}\nTemporal    {cluster.temporal.address}")
    for worker in workers:
        print(f"Worker      {worker.url}/readyz, process {worker.pid}")
    print(f"Logs        {cluster.folder}\n\n{web.log.read_text().strip()}\n")
    print("Ctrl-C stops them all, and removes their data.", flush=True)
    await asyncio.Event().wait()


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse():
    parser = argparse.ArgumentParser("scripts/cluster", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(run, summary):
        added = commands.add_parser(run.__name__, help=summary, description=summary)
        added.set_defaults(run=run)
        return added.add_argument

    add = command(up, "Run two workers and the web app until Ctrl-C. This is the default.")
    add("agent", nargs="?", default="echo", help="as `treadle run` takes it")
    add = command(check, "Kill, freeze and restart things, and count what is lost or repeated.")
    add("--workload", choices=WORKLOADS, default="desk")
    add("--sessions", type=positive, default=500)
    add("--seconds", type=positive, default=90, help="over which they arrive")
    add("--kills", type=positive, default=4)
    add("--max-takeover", type=positive, default=20, help="seconds")
    add("--careless", action="store_true", help="call the tools idempotent, which they are not")
    add = command(throughput, "Measure turns a second, with one worker and with two.")
    add("--sessions", type=positive, default=50, help="in each of four rounds")
    return parser.parse_args(sys.argv[1:] or ["up"])


def main():
    options, load = parse(), os.getloadavg()[0]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with Cluster() as cluster:
            figures, passed = asyncio.run(options.run(cluster, options))
            for command in () if passed else cluster.commands:
                print(f"{command.log.name}:\n{command.log.read_text()[-2000:]}", file=sys.stderr)
    except KeyboardInterrupt:
        return 0 if options.run is up else 130
    except (OSError, RuntimeError) as error:
        return f"The cluster cannot run. {error}"
    print(json.dumps(figures | {"load_before": round(load, 1)}))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
