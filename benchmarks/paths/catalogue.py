"""Every path, and the jobs among them that peers can do too."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.paths.workload import Job, Plan, prose

PROTOCOLS = ("openai-chat", "openai-responses", "anthropic", "gemini")
STRATEGIES = ("nlt", "xml", "natural", "hybrid", "constrained")
STORES = ("memory", "jsonl", "sqlite", "postgres")


@dataclass(frozen=True)
class Place:
    """Where a path finds its servers, and an empty folder of its own."""

    url: str
    tls_url: str
    folder: Path
    service: str | None = None
    """The address of PostgreSQL or Temporal, for the paths that need one."""

    def base_url(self, job: Job) -> str:
        return self.tls_url if job.tls else self.url

    def store(self, kind: str | None) -> str | None:
        files = {"jsonl": f"{self.folder}/logs/", "sqlite": f"{self.folder}/logs.db"}
        return (files | {"postgres": self.service}).get(kind, kind)


@dataclass(frozen=True)
class Case:
    """A path at its usual size. `work` is a job for that size, or a function of Treadle's."""

    usual: int
    unit: str
    work: Callable[[int], Job] | str
    options: tuple = ()

    @property
    def is_shared(self) -> bool:
        return not isinstance(self.work, str)


def steps(**fields) -> Case:
    return Case(5, "steps", lambda n: Job(Plan(steps=n), **fields))


def answer(**fields) -> Case:
    return Case(2000, "characters", lambda n: Job(Plan(steps=0, answer=n), **fields))


def arguments(**fields) -> Case:
    def job(n):
        return Job(Plan(steps=1, arguments={"query": prose(n)}), **fields)

    return Case(2000, "characters", job)


def turns(store: str) -> Case:
    return Case(5, "turns", lambda n: Job(Plan(steps=1, answer=100), store=store, turns=n))


def each(names, cases: Callable[[str], dict[str, Case]]) -> dict[str, Case]:
    return {key.format(name): case for name in names for key, case in cases(name).items()}


WHOLE = Job(stream=False)
COMMANDS = ("help", "models", "run", "call", "create", "sessions", "approvals", "completion")
COMMANDS += ("chat", "serve", "mcp", "worker", "codegen")
INTERFACES = ("run", "stream", "web", "command")
FEATURES = {
    "plain": (20, "steps"),
    "workflow": (20, "steps"),
    "code_mode": (20, "calls"),
    "handoff": (20, "steps"),
    "checks": (20_000, "characters"),
    "budget": (1000, "past charges"),
    "memory": (1000, "past messages"),
    "workspace": (100, "files"),
}
CASES = {
    **each(
        PROTOCOLS,
        lambda protocol: {
            "protocol/{}/stream": steps(protocol=protocol),
            "protocol/{}/whole": steps(protocol=protocol, stream=False),
            "protocol/{}/answer": answer(protocol=protocol),
            "protocol/{}/arguments": arguments(protocol=protocol),
            "protocol/{}/images": Case(
                300, "KB an image", lambda n: replace(WHOLE, protocol=protocol, image=n)
            ),
        },
    ),
    "run/tls": steps(tls=True, stream=False),
    "run/sync": steps(run_sync=True, sync_tools=True, stream=False),
    "run/sync-tools": steps(sync_tools=True, stream=False),
    "run/tools": Case(200, "tools", lambda n: replace(WHOLE, tools=n)),
    "run/calls": Case(10, "calls a reply", lambda n: replace(WHOLE, plan=Plan(steps=1, calls=n))),
    "run/results": Case(25_000, "characters", lambda n: replace(WHOLE, result=n)),
    "run/typed": Case(20, "rows", lambda n: replace(WHOLE, plan=Plan(steps=1, rows=n))),
    **each(STORES, lambda s: {"store/{}/steps": steps(store=s), "store/{}/turns": turns(s)}),
    **each(
        STRATEGIES,
        lambda name: {
            "strategy/{}/steps": Case(5, "steps", "features.strategy", (name, "steps")),
            "strategy/{}/text": Case(2000, "characters", "features.strategy", (name, "text")),
        },
    ),
    **each(
        STORES,
        lambda store: {
            "log/{}/open": Case(10_000, "events", "logs.opening", (store,)),
            "log/{}/turn": Case(1000, "events", "logs.one_more_turn", (store,)),
            "log/{}/fork": Case(1000, "events", "logs.fork", (store,)),
            "log/{}/export": Case(1000, "events", "logs.export", (store,)),
            "log/{}/list": Case(100, "sessions", "logs.listing", (store,)),
            "log/{}/prune": Case(50, "sessions", "logs.pruning", (store,)),
        },
    ),
    "log/sqlite/turn-elsewhere": Case(1000, "events", "logs.turn_elsewhere"),
    "feature/principal": Case(200, "tools", "features.principal"),
    "feature/first-run": Case(20, "tools", "features.first_run"),
    "feature/approval": Case(1, "approvals", "features.approval"),
    "feature/sub-agents": Case(3, "sub-agents", "features.sub_agents"),
    "feature/compaction": Case(50, "steps", "features.compaction"),
    "feature/shell": Case(2, "commands", "features.shell"),
    "feature/routes": Case(5, "calls", "features.routes"),
    "feature/mcp-client": Case(5, "calls", "features.mcp_client"),
    "feature/mcp-server": Case(5, "calls", "serving.mcp_server"),
    "feature/web": Case(2000, "characters", "serving.web"),
    **{
        f"through/{feature}/{way}": Case(*size, "interfaces.through", (feature, way))
        for feature, size in FEATURES.items()
        for way in INTERFACES
    },
    **each(COMMANDS, lambda name: {"command/{}": Case(0, "", "commands.command", (name,))}),
}
