"""Functions, methods and classes as tools, and the functions that their facts name."""

import asyncio
import subprocess
import sys
import threading
from contextvars import ContextVar
from functools import partial, wraps

import pytest

from treadle.errors import ConfigError, ToolError
from treadle.tools import NOT_DONE, Context, Tool, ToolRegistry, tool


def add(a: int, /, b: int = 1) -> int:
    return a + b


class Till:
    def __init__(self, limit):
        self.limit = limit

    @tool(approval=lambda self, cents: cents > self.limit)
    async def refund(self, cents: int) -> int:
        return self.limit - cents

    def balance(self, ctx: Context) -> str:
        return f"{ctx.deps}: {self.limit}"

    @classmethod
    @tool(read_only=True)
    def kind(cls) -> str:
        return cls.__name__

    async def __call__(self, times: int) -> int:
        return self.limit * times


class SendSMS(Tool):
    """Send a text."""

    approval = lambda to: to.startswith("+")  # noqa: E731

    def run(self, to: str) -> str:
        return f"sent to {to}"

    async def reconcile(self, to, context):
        return f"{self.name} reached {to}" if context.idempotency_key == "known" else NOT_DONE


class Query(Tool):
    name = "sql"
    parameters = {"properties": {"rows": {"type": "integer", "default": 10}}}  # noqa: RUF012

    async def run(self, context: Context, **arguments):
        return context.deps, arguments


@pytest.mark.parametrize(
    ("source", "name", "arguments", "expected"),
    [
        (add, "add", {"a": "2"}, 3),
        (partial(add, 10), "add", {"b": 5}, 15),
        (Till(9).refund, "refund", {"cents": 4}, 5),
        (Till(9).balance, "balance", {}, "shop: 9"),
        (Till.kind, "kind", {}, "Till"),
        (Till(9), "till", {"times": 2}, 18),
        (tool(lambda text: text * 2, name="twice"), "twice", {"text": "a"}, "aa"),
        (SendSMS, "send_sms", {"to": 112}, "sent to 112"),
        (Query(), "sql", {}, ("shop", {"rows": 10})),
    ],
)
async def test_anything_callable_is_a_tool(source, name, arguments, expected):
    registry = ToolRegistry([source])
    assert [spec.name for spec in registry.definitions()] == [name]
    assert await registry.execute(name, arguments, Context(deps="shop")) == expected


async def test_a_tool_is_still_called_as_its_function_was():
    assert tool(add)(2, b=3) == 5
    assert await Till(9).refund(2) == 7


async def test_the_model_cannot_supply_the_context():
    with pytest.raises(ToolError, match="`ctx`"):
        await ToolRegistry([Till(1).balance]).execute("balance", {"ctx": {}})
    result = await ToolRegistry([Query]).execute("sql", {"context": "forged"}, Context(deps="real"))
    assert result == ("real", {"rows": 10})


def test_a_class_gives_its_tool_a_description():
    assert SendSMS().spec.description == "Send a text."
    assert Query().spec.description == ""
    with pytest.raises(ConfigError, match="no `run` method"):
        ToolRegistry([type("Empty", (Tool,), {})]).definitions()


async def test_a_registry_keeps_order_and_undoes_additions():
    registry = ToolRegistry([SendSMS])
    before = registry.version
    undo = registry.add(add)
    assert [each.name for each in registry] == ["send_sms", "add"]
    with pytest.raises(ConfigError, match=r"named 'add': .*\.add and .*Till\.balance"):
        registry.add(tool(Till(1).balance, name="add"))
    with pytest.raises(ToolError, match=r"Did you mean 'add'\? Known: add, send_sms"):
        await registry.execute("ad", {})
    added = registry.version
    undo()
    assert registry.get("add") is None
    assert len({before, added, registry.version}) == 3


async def over_limit(cents, where: Context):
    return cents > where.deps


@pytest.mark.parametrize(
    "predicate",
    [
        lambda cents: cents > 50,
        lambda cents, /, limit=50: cents > limit,
        lambda arguments: arguments["cents"] > 50,
        lambda cents, _: cents > 50,
        lambda ctx, args: args["cents"] > ctx.deps,
        lambda currency, **rest: currency == "EUR" and rest["cents"] > 50,
        over_limit,
    ],
)
async def test_a_predicate_gets_what_it_names(predicate):
    @tool(approval=predicate)
    def refund(cents: int, currency: str = "EUR"): ...

    for cents, asks in (("51", True), (50, False)):
        arguments = refund.validate({"cents": cents})
        assert await refund.needs_approval(arguments, Context(deps=50)) is asks


@pytest.mark.parametrize(
    "predicate", [lambda curency: curency == "EUR", lambda money: money == "EUR"]
)
def test_a_mistyped_predicate_is_refused_before_it_lets_a_call_through(predicate):
    @tool(approval=predicate)
    def refund(currency: str): ...

    with pytest.raises(ConfigError, match=r"approval function of tool 'refund'.*currency"):
        _ = refund.spec


async def test_facts_work_on_methods_and_classes():
    assert await Till(9).refund.needs_approval({"cents": 10}, Context())
    assert not await Till(99).refund.needs_approval({"cents": 10}, Context())
    sms = SendSMS()
    assert await sms.needs_approval({"to": "+47"}, Context())
    known = Context(idempotency_key="known")
    assert await sms.find_outcome({"to": "1"}, known) == "send_sms reached 1"
    assert await sms.find_outcome({"to": "1"}, Context()) is NOT_DONE
    assert await tool(add).find_outcome({"a": 1}, Context()) is None


async def test_wrapping_a_tool_keeps_its_need_for_approval():
    gated = tool(add, approval=True)
    logged = wraps(gated)(lambda *args, **kwargs: gated(*args, **kwargs))
    for source in (tool(gated, name="plus"), partial(gated, b=2), logged):
        [wrapped] = ToolRegistry([source])
        assert await wrapped.needs_approval({"a": 1}, Context())


async def test_hundreds_of_blocking_tools_run_at_once_with_their_contextvars():
    everyone, request = threading.Barrier(300), ContextVar("request")

    def block() -> int:
        everyone.wait(timeout=60)
        return request.get()

    registry = ToolRegistry([block])

    async def call(number):
        request.set(number)
        return await registry.execute("block", {})

    assert await asyncio.gather(*map(call, range(300))) == list(range(300))


def test_a_hung_tool_does_not_hold_up_the_exit():
    program = """
import asyncio, threading
from treadle.tools import ToolRegistry
started = threading.Event()
def hang():
    started.set()
    threading.Event().wait()
async def main():
    task = asyncio.create_task(ToolRegistry([hang]).execute("hang", {}))
    while not started.is_set():
        await asyncio.sleep(0.01)
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("error", [SystemExit(2), StopIteration()])
async def test_an_error_that_would_wreck_the_loop_is_an_ordinary_failure(error):
    def fail():
        raise error

    with pytest.raises(RuntimeError):
        await ToolRegistry([fail]).execute("fail", {})


async def test_a_generator_runs_inside_its_call():
    def threads():
        yield threading.current_thread()

    async def broken():
        yield 1
        raise ToolError("Out of stock.")

    registry = ToolRegistry([threads, broken])
    [thread] = await registry.execute("threads", {})
    assert thread is not threading.current_thread()
    with pytest.raises(ToolError, match="Out of stock"):
        await registry.execute("broken", {})
