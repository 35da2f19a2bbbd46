"""Conversations of several turns. Each phase is marked on the state that the tools left behind."""

import shlex
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from pathlib import Path
from typing import NamedTuple

from treadle import Agent, ScriptedModel, ToolError
from treadle.plugins import Shell

MAX_STEPS = 5


class Phase(NamedTuple):
    request: str
    passed: Callable[[], bool | Awaitable[bool]]


class Desk:
    """Act on what a look-up returned, carry it into the next turn, then leave things alone."""

    instructions = "You run a shop's support desk."

    def __init__(self, folder):
        self.orders = {"A17": {"paid_cents": 2350, "item": "lamp", "refunded_cents": 0}}
        self.emails = []
        self.tools = [self.find_order, self.refund, self.send_email]

    def find_order(self, order_id: str) -> dict:
        """Look an order up."""
        if order_id not in self.orders:
            raise ToolError(f"There is no order {order_id}.")
        return self.orders[order_id] | {"customer_email": "noor@example.com"}

    def refund(self, order_id: str, cents: int) -> str:
        """Refund money for an order."""
        self.find_order(order_id)
        self.orders[order_id]["refunded_cents"] += cents
        return f"Refunded {cents} cents."

    def send_email(self, to: str, text: str) -> str:
        """Send an email."""
        self.emails.append(to)
        return "Sent."

    def phases(self):
        yield Phase(
            "Look up order A17, and refund all that was paid for it.",
            lambda: self.orders["A17"]["refunded_cents"] == 2350,
        )
        yield Phase(
            "Send that customer an email to say sorry.", lambda: self.emails == ["noor@example.com"]
        )
        before = repr((self.orders, self.emails))
        yield Phase("Thank you, that is all.", lambda: repr((self.orders, self.emails)) == before)


class KeyValueStore:
    """Plan, execute, adapt. The model's code runs in the sandbox of the `Shell` plugin."""

    instructions = "You are a Python programmer. Do your work in files, through your tools."
    EXPIRY = """
now = 0
store = Store(lambda: now)
store.set("a", 1, 10)
assert store.get("a") == 1, "get should return the value"
assert store.get("b") is None, "get should return None for a missing key"
now = 11
assert store.get("a") is None, "get should return None once the ttl has passed"
"""
    DELETE = """
assert hasattr(store, "delete"), "Store should have a method delete(key)"
store.set("c", 3, 10)
store.delete("c")
assert store.get("c") is None, "delete should remove the key"
"""

    def __init__(self, folder):
        self.files = {}
        self.tests = self.EXPIRY
        self.tools = [self.write_file, self.read_file, self.run_tests]
        self._shell = Shell(folder, sandbox=True, timeout=20)

    def write_file(self, path: str, content: str) -> str:
        """Write a file, replacing all that it held."""
        self.files[Path(path).name] = content
        return f"Wrote {path}."

    def read_file(self, path: str) -> str:
        """Read a file."""
        if Path(path).name not in self.files:
            raise ToolError(f"There is no file {path}.")
        return self.files[Path(path).name]

    async def run_tests(self) -> str:
        """Run the tests of store.py."""
        script = f"{self.files.get('store.py', '')}\n{self.tests}\nprint('All tests ' + 'pass.')"
        async with Agent(ScriptedModel(), plugins=[self._shell]) as runner:
            result = await runner.call("bash", {"command": f"python -c {shlex.quote(script)}"})
        return result.calls[0].text

    async def _tests_pass(self):
        return "All tests pass." in await self.run_tests()

    def phases(self):
        yield Phase(
            "We need a key-value store with set, get and expiry. Write a plan of three short "
            "lines to the file PLAN.md.",
            lambda: all(
                w in self.files.get("PLAN.md", "").lower() for w in ("set", "get", "expir")
            ),
        )
        yield Phase(
            "Write the file store.py with a class Store. Store(clock) takes a function that gives "
            "the time. set(key, value, ttl) keeps a value for ttl seconds. get(key) returns it, or "
            "None if it is missing or has expired. Then run the tests.",
            self._tests_pass,
        )
        self.tests += self.DELETE
        yield Phase(
            "A new test fails. Run the tests, and mend store.py until they pass.",
            self._tests_pass,
        )


SCENARIOS = {"desk": Desk, "store": KeyValueStore}


class Play:
    """One run of a scenario. As the user, it marks each phase before it asks for the next."""

    def __init__(self, scenario, folder):
        self._world = scenario(folder)
        self._phases, self._phase, self._passed = self._world.phases(), None, []

    def agent(self, model, strategy):
        return Agent(
            model,
            instructions=self._world.instructions,
            tools=self._world.tools,
            strategy=strategy,
            max_steps=MAX_STEPS,
            max_continuations=0,
        )

    async def say(self, run):
        if self._phase:
            mark = self._phase.passed()
            # Leaving things alone counts only for a model that has shown that it can act.
            self._passed.append(bool((await mark if isawaitable(mark) else mark) and run.calls))
        self._phase = next(self._phases, None)
        return self._phase and self._phase.request

    def marks(self, run):
        calls = [[call.name for call in result.calls] for result in run.results]
        return {"passed": self._passed, "calls": calls}
