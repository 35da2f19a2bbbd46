import asyncio
import json
import re
import uuid
from dataclasses import dataclass
from typing import Literal

import pytest

from treadle import (
    NOT_DONE,
    Agent,
    ConfigError,
    Context,
    ContextOverflow,
    ModelError,
    Principal,
    ProxyTool,
    RateLimit,
    ToolError,
    call_text,
    tool,
)
from treadle.plugins import Audit, Todos
from treadle.testing import crash_test, crash_test_sync, tool_call

SCRIPT = [tool_call("refund", order="7"), "Refunded."]


class Bank:
    def __init__(self):
        self.paid = []
        self.keys = set()
        self.watched = {"effects": lambda: self.paid, "reset": self.paid.clear}

    def refund(self, careful=False, **facts):
        def refund(order: str, context: Context) -> str:
            if not (careful and context.idempotency_key in self.keys):
                self.keys.add(context.idempotency_key)
                self.paid.append(order)
            return "Sent."

        return tool(refund, **facts)

    def agent(self, name="agent", **facts):
        return Agent("claude-sonnet-5-6", name=name, tools=[self.refund(**facts)])

    def look_up(self, context: Context):
        return "Sent." if context.idempotency_key in self.keys else NOT_DONE


@pytest.fixture
def bank():
    return Bank()


async def test_an_undeclared_tool_is_safe_and_its_doubt_is_noted(bank):
    report = await crash_test(bank.agent(), SCRIPT, **bank.watched)
    assert (
        report.summary == "28 crashes, around 7 appends, and 1 failure after an effect: 0 problems."
    )
    assert "outcome of refund unknown" in str(report)


@pytest.mark.parametrize("approval", [False, True])
async def test_honest_tools_pass(bank, approval):
    for facts in ({"idempotent": True, "careful": True}, {"reconcile": bank.look_up}):
        report = await crash_test(bank.agent(approval=approval, **facts), SCRIPT, **bank.watched)
        assert report and not report.notes


@pytest.mark.parametrize("fact", ["read_only", "idempotent"])
def test_a_false_declaration_fails_and_is_named(bank, fact):
    with pytest.raises(AssertionError) as failure:
        crash_test_sync(bank.agent(**{fact: True}), SCRIPT, **bank.watched)
    assert str(failure.value).splitlines()[2:] == [
        'Repeated effect: "7" came to 2, and to 1 with no crash. '
        f"refund ran again, because it is declared {fact}.",
        "  Crash before append 5 (CallFinished refund), then resume",
        *["  Failure after effect 1 (refund), then an identical retry"] * (fact == "idempotent"),
    ]


async def test_a_hook_that_retries_after_an_error_is_found(bank):
    def retrying(host):
        @host.around_call
        async def twice(call, run):
            try:
                return await run()
            except OSError:
                return await run()

    agent = Agent("gpt-5", tools=[bank.refund()], plugins=[retrying])
    with pytest.raises(AssertionError, match=r"Repeated effect.*\n  Failure after effect 1"):
        await crash_test(agent, SCRIPT, **bank.watched)


POST = [tool_call("post", channel="news", text="We ship on Monday."), "Posted."]


def board(posts, channel_type=str, **facts):
    def post(channel: channel_type, text: str) -> None:
        posts.append(text)

    return Agent("gpt-5", tools=[tool(post, **facts)], approver=lambda request: True)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"once_per": ["channel"]},
        {"channel_type": Literal["news", "sales"], "approval": True},
    ],
)
async def test_a_reworded_retry_is_held_back_whatever_the_approver_would_say(how):
    posts = []
    report = await crash_test(board(posts, **how), POST, effects=lambda: posts)
    assert report.summary.endswith("2 failures after an effect: 0 problems.")


@pytest.mark.parametrize(
    "how", [{"channel_type": Literal["news", "sales"]}, {"once_per": ["channel", "text"]}]
)
async def test_an_effect_that_only_free_text_names_is_found_and_made_up_text_is_not_sent(how):
    posts = []
    [problem] = (await crash_test(board(posts, **how), POST, check=False)).problems
    assert problem.startswith("Reworded repeat: post would run again unasked")
    assert problem.endswith("Failure after effect 1 (post), then a reworded retry")
    assert set(posts) == {"We ship on Monday."}


async def test_a_tool_that_has_two_effects_in_a_script_fails_at_each(bank):
    script = [SCRIPT[0], tool_call("refund", order="8"), "Both are refunded."]
    report = await crash_test(bank.agent(idempotent=True), script, check=False, **bank.watched)
    assert [re.findall(r'"\d"|after effect \d', problem) for problem in report.problems] == [
        ['"7"', "after effect 1"],
        ['"8"', "after effect 2"],
    ]


@pytest.mark.parametrize(
    "effects",
    [
        len,
        lambda paid: {"balance": 100.1 - 0.1 * len(paid)},
        lambda paid: [f"{place}: {order}" for place, order in enumerate(paid)],
    ],
)
async def test_effects_come_in_several_shapes_and_need_no_reset(bank, effects):
    watched = {"effects": lambda: effects(bank.paid), "check": False}
    assert await crash_test(bank.agent(), SCRIPT, **watched)
    report = await crash_test(bank.agent(idempotent=True), SCRIPT, **watched)
    assert "Repeated effect" in report.problems[0]


@pytest.mark.parametrize(
    ("answer", "watched", "finding"),
    [
        (NOT_DONE, True, "Repeated effect.*reconcile said NOT_DONE"),
        (NOT_DONE, False, "Repeated call.*reconcile said NOT_DONE"),
        ("Sent.", True, "Lost effect"),
        ("Sent.", False, "Lost call: refund never ran"),
    ],
)
async def test_a_reconcile_that_lies_fails_even_with_no_effects(bank, answer, watched, finding):
    agent = bank.agent(reconcile=lambda: answer)
    with pytest.raises(AssertionError, match=finding):
        await crash_test(agent, SCRIPT, **(bank.watched if watched else {}))


async def test_with_no_effects_it_says_what_it_took_on_trust(bank):
    report = await crash_test(bank.agent(idempotent=True), SCRIPT)
    assert "NOT checked" in str(report) and "Taken on trust: refund ran again" in str(report)


async def test_a_repeat_that_raises_is_a_changed_result():
    keys = set()

    @tool(idempotent=True)
    def refund(order: str, context: Context) -> None:
        if context.idempotency_key in keys:
            raise ToolError("Duplicate key.")
        keys.add(context.idempotency_key)

    with pytest.raises(AssertionError, match=r"Changed result: refund ended as error \(Duplicate"):
        await crash_test(Agent("gpt-5", tools=[refund]), SCRIPT)


async def test_a_factory_shows_what_depends_on_memory(bank):
    def forgetful(host):
        orders = {}

        @host.before_step
        def count(turn):
            if not turn.progress.replies:
                orders["steps"] = 0
            orders["steps"] += 1

    def make():
        return Agent("gpt-5", tools=[bank.refund()], plugins=[forgetful])

    assert await crash_test(make(), SCRIPT)
    with pytest.raises(AssertionError, match="Stuck session: it failed with KeyError"):
        await crash_test(make, SCRIPT)


async def test_a_lock_that_a_crash_leaves_behind_is_a_stuck_session(bank):
    locked = []

    def locking(host):
        @host.around_turn
        async def lock(turn, run):
            if locked:
                await asyncio.Future()
            locked.append(True)
            try:
                await run()
            except Exception:
                locked.clear()  # A kill runs no handler.
                raise
            locked.clear()

    agent = Agent("gpt-5", tools=[bank.refund()], plugins=[locking])
    with pytest.raises(AssertionError, match="Stuck session: it did not finish"):
        await crash_test(agent, SCRIPT, reset=locked.clear, timeout=2)


@pytest.mark.parametrize("careful", [True, False])
async def test_sub_agents_with_approvals_side_by_side(bank, careful):
    clerk = bank.agent("clerk", approval=True, idempotent=True, careful=careful)
    lead = Agent("gpt-5", name="lead", tools=[clerk], parallel_tools=True)
    script = {
        "lead": [[tool_call(clerk, task="7"), tool_call(clerk, task="8")], "Both done."],
        "clerk": [
            lambda request: (
                "Done."
                if request.messages[-1].role == "tool"
                else tool_call("refund", order=request.messages[0].text)
            )
        ]
        * 4,
    }
    report = await crash_test(lead, script, check=False, **bank.watched)
    repeated = {problem[:20] for problem in report.problems}
    assert repeated == (set() if careful else {'Repeated effect: "7"', 'Repeated effect: "8"'})


async def test_the_agents_store_limits_and_people_are_left_alone(bank, tmp_path):
    told, limits = [], [RateLimit(1, 3600)]
    tools = [bank.refund(approval=True)]
    clerk = Agent("gpt-5", name="clerk", tools=tools, rate_limits=limits, store=tmp_path / "c.db")
    watching = {"on_approval": told.append, "plugins": [Audit(told.append)]}
    lead = Agent("gpt-5", tools=[clerk], store=tmp_path / "lead.db", **watching)
    script = {"agent": [tool_call(clerk, task="7"), "Done."], "clerk": SCRIPT}
    report = await crash_test(lead, script, **bank.watched)
    assert (list(tmp_path.iterdir()), told) == ([], [])
    assert "no effects" not in str(report)


async def test_plugins_typed_output_errors_and_later_messages(bank):
    @dataclass
    class Answer:
        done: bool

    async def title(text: str) -> str:
        return await call_text(text, model="gpt-5")

    def todo(status):
        return tool_call("write_todos", todos=[{"text": "Refund", "status": status}])

    tools = [bank.refund(), tool(title, read_only=True), ProxyTool("confirm", "Ask.", {})]
    agent = Agent("gpt-5", tools=tools, plugins=[Todos()], output=Answer)
    busy = ModelError("Busy", retryable=True)
    script = [todo("pending"), busy, SCRIPT[0], todo("completed"), Answer(True)]
    script += [[tool_call(title, text="Hi"), tool_call("confirm")], "A title", Answer(False)]
    assert await crash_test(agent, script, then=["And now?"], **bank.watched)


async def test_a_reply_may_depend_on_a_result():
    shipped = []

    def create() -> dict:
        return {"id": str(uuid.uuid4())}

    def ship(id: str) -> None:
        shipped.append(id)

    def ship_it(request):
        return tool_call(ship, **json.loads(request.messages[-1].parts[0].text))

    agent, script = Agent("gpt-5", tools=[create, ship]), [tool_call(create), ship_it, "Done."]
    assert "only their number" in str(await crash_test(agent, script, effects=lambda: shipped))


async def test_crashes_around_a_compaction_for_a_bound_principal(bank):
    seen = set()

    def spy(host):
        host.on_event(lambda session, event: seen.add(type(event).__name__))

    agent = Agent("gpt-5", tools=[bank.refund()], plugins=[spy])
    agent = agent.bind(Principal("alice", scopes=["tool:refund"]))
    script = ["Noted.", ContextOverflow("Too long"), *SCRIPT]
    report = await crash_test(agent, script, prompt="word " * 5000, then=["Go"], **bank.watched)
    crashes, appends = map(int, re.findall(r"\d+", report.summary)[:2])
    assert "Compacted" in seen and crashes == 4 * appends


async def test_a_rejected_call_never_runs(bank):
    report = await crash_test(bank.agent(approval=True), SCRIPT, approver=lambda _: "Too much.")
    assert bank.paid == [] and "Too much." in str(report)


async def test_a_test_that_could_prove_nothing_is_refused(bank):
    with pytest.raises(ConfigError, match="Did you mean 'refund'"):
        await crash_test(bank.agent(), [tool_call("refnd"), "Done."])
    with pytest.raises(AssertionError, match="Nothing is scripted"):
        await crash_test(bank.agent(), SCRIPT[:1])
    with pytest.raises(AssertionError, match="unused"):
        await crash_test(bank.agent(), ["Hi", *SCRIPT])
    bank.paid.clear()
    for problem in ("different effects.*Pass reset=", "saw nothing new.*Pass reset="):
        with pytest.raises(ConfigError, match=problem):
            await crash_test(bank.agent(), SCRIPT, effects=lambda: set(bank.paid))
    with pytest.raises(ConfigError, match="takes a function"):
        await crash_test(bank.agent(), SCRIPT, effects=bank.paid)
