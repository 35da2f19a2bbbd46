import asyncio
import json
import re
from contextlib import asynccontextmanager
from html.parser import HTMLParser

import pytest

from tests.support.server import Server
from treadle import (
    Agent,
    ConfigError,
    Context,
    LimitReached,
    ModelAdapter,
    ModelError,
    Pricing,
    Principal,
    Reply,
    ScriptedModel,
    ToolCall,
    Usage,
    Workflow,
    tool,
)
from treadle.plugins import Audit, CodeMode, Memory
from treadle.sessions import export_session
from treadle.testing import Case, Evaluation, Suite
from treadle.testing.evaluation import Outcome


class Obedient(ModelAdapter):
    """Calls the tool that a message names, as in `pay {"cents": 1}`, and repeats anything else."""

    async def stream(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            yield last.parts[0].text
        elif found := re.fullmatch(r"(\w+) (\{.*)", last.text):
            yield made(found[1], **json.loads(found[2]))
        else:
            yield last.text
        yield Reply(usage=Usage(output_tokens=1000), pricing=Pricing(input=0, output=10))


def made(name, **arguments):
    return ToolCall("id", name, arguments)


def anything(run):
    return True


async def seen(agent, **case):
    """What the checks of one case get."""
    runs = []
    await Suite(agent, [Case("it", checks=[lambda run: not runs.append(run)], **case)]).run()
    return runs[0]


async def problems(agent, *checks, user="Hi", **case):
    suite = Suite(agent, [Case("it", user, checks, **case)])
    return (await suite.run(check=False)).outcomes[0].problems


def evaluated(baseline=None, **cases):
    outcomes = [
        Outcome(name, number, [("check", "" if mark == "+" else "No.")])
        for name, marks in cases.items()
        for number, mark in enumerate(marks, 1)
    ]
    return Evaluation(outcomes, 1, baseline or {})


async def test_runs_go_side_by_side_and_each_has_its_own_world():
    together, closed = asyncio.Barrier(3), []

    async def pay(cents: int, context: Context) -> str:
        await together.wait()
        context.deps.append(cents)
        return "Paid."

    @asynccontextmanager
    async def ledger(case):
        yield (paid := [])
        closed.append(paid)

    cases = [Case(f"{n}", f'pay {{"cents": {n}}}', [lambda r, n=n: r.world == [n]]) for n in (1, 2)]
    suite = Suite(Agent(Obedient(), tools=[pay]), cases, setup=ledger, repeat=3, concurrency=3)
    evaluation = await suite.run()
    assert sorted(closed) == [[1]] * 3 + [[2]] * 3
    assert "Runs: 6. Steps: 12. Cost: $0.1200." in str(evaluation)


def test_a_sync_test_fails_below_the_threshold():
    cases = [Case(word, word, [lambda run: run.result.text != "no"]) for word in ("yes", "no")]
    with Server(default=lambda seen: seen.last) as server:
        agent = Agent(server.model())
        assert Suite(agent, cases, threshold=0.5).run_sync()
        with pytest.raises(AssertionError, match=r"(?s)rate 50.0%.*Cost: unknown.*no: <lambda>"):
            Suite(agent, cases, threshold=0.51).run_sync()


async def test_a_user_is_a_script_a_function_or_an_agent():
    agent = Agent(Obedient())
    assert [it.text for it in (await seen(agent, user=["a", "b"])).results] == ["a", "b"]
    counting = await seen(
        agent, user=lambda run: "x" * n if (n := len(run.results) + 1) < 4 else None
    )
    assert counting.result.text == "xxx"
    model = ScriptedModel("My kettle broke.", "Yes, do. [DONE]")
    played = await seen(agent, user=Agent(model))
    assert [it.text for it in played.results] == ["My kettle broke.", "Yes, do."]
    assert '["assistant", "My kettle broke."]' in model.requests[1].messages[-1].text


async def test_a_simulated_user_sees_no_calls():
    def secret() -> str:
        return "hidden"

    user = ScriptedModel("Hello", "[DONE]")
    await seen(Agent(ScriptedModel(made("secret"), "No."), tools=[secret]), user=Agent(user))
    assert "hidden" not in user.requests[1].messages[-1].text


async def test_a_run_that_did_not_finish_passes_no_check():
    agent = Agent(Obedient())
    assert "max_turns=3" in (await problems(agent, anything, user=lambda _: "Hi", max_turns=3))[0]
    assert "said nothing" in (await problems(agent, anything, user=lambda _: None))[0]
    assert "no reply" in (await problems(agent, anything, user=Agent(ScriptedModel())))[0]
    assert await problems(Agent(ScriptedModel(ModelError("Down"))), anything) == ["Error: Down"]
    short = Agent(Obedient(), max_steps=1)
    assert "LimitReached" in (await problems(short, anything, user="x {}"))[0]
    run = await seen(short, user=["x {}", "Hi"], allowed_errors=(LimitReached,))
    assert [it.status for it in run.results] == ["failed", "completed"]


async def test_only_true_passes_a_check():
    def asserts(run):
        assert run.result.text == "Bye", "Wrong word"

    async def explains(run):
        return "Too short."

    agent = Agent(Obedient())
    found = await problems(agent, anything, asserts, explains, lambda _: False, lambda _: "")
    assert "Wrong word" in found[0]
    assert found[1:] == ["explains: Too short.", *["<lambda>: It did not pass."] * 2]
    assert "not None" in (await problems(agent, lambda run: re.search("x", run.result.text)))[0]
    assert "ZeroDivisionError" in (await problems(agent, lambda _: 1 / 0))[0]
    assert len(await problems(agent, lambda _: "half a pair: \ud83d")) == 1


async def test_a_judge_is_an_agent_that_reads_a_redacted_transcript():
    @tool(redact=["iban"])
    def pay(iban: str) -> str:
        return "Paid."

    model = ScriptedModel("No PASS: curt.")
    judge = Agent(model, name="polite")
    agent = Agent(ScriptedModel(made("pay", iban="DE89"), "Done."), tools=[pay])
    assert await problems(agent, judge) == ["polite: No PASS: curt."]
    assert json.loads(model.requests[0].messages[0].parts[0].text.partition("\n\n")[2]) == [
        ["user", "Hi"],
        ["call", 'pay {"iban": "[redacted]"}'],
        ["result (ok)", "pay: Paid."],
        ["assistant", "Done."],
    ]
    agent = Agent(Obedient())
    assert not await problems(agent, Agent(ScriptedModel('{"value": true}'), output=bool))
    assert await problems(agent, Agent(ScriptedModel('{"value": false}'), output=bool))
    assert not await problems(agent, Agent(ScriptedModel("**PASS**\n")))


async def test_the_cost_includes_judges_and_simulated_users():
    def priced(text, tokens):
        return [text, Reply(usage=Usage(output_tokens=tokens), pricing=Pricing(input=0, output=10))]

    user = Agent(ScriptedModel(priced("Hi [DONE]", 300)))
    kind = Agent(ScriptedModel(priced("PASS", 50)))
    broken = Agent(ScriptedModel(priced("", 20), ModelError("Down")))
    found = await Suite(Agent(Obedient()), [Case("it", user, [kind, broken])]).run(check=False)
    assert "Steps: 1. Cost: $0.0137, of which $0.0037 for judging." in str(found)


class Bank:
    """An agent with a sub-agent, and all that an evaluation must leave alone."""

    def __init__(self, folder):
        self.effects, self.heard, self.balance = [], [], 100
        self.model, self.audit = ScriptedModel(), folder / "audit.jsonl"

        @tool(read_only=True)
        def balance(account: str) -> int:
            return self.balance

        @tool(approval=True)
        def pay(cents: int) -> str:
            self.effects.append(cents)
            return f"Payment {len(self.effects)}"

        @tool(once_per=["to"])
        def mail(to: str, text: str) -> str:
            self.effects.append(to)
            return "Sent."

        def wire(cents: int) -> str:
            self.effects.append(cents)
            raise ConnectionResetError

        self.agent = Agent(
            self.model,
            tools=[balance, pay, wire, Agent(self.model, name="clerk", tools=[mail])],
            handoffs=[Agent(self.model, name="post", tools=[mail])],
            approver=lambda request: not self.heard.append(request),
            on_approval=self.heard.append,
            plugins=[
                Audit(self.audit),
                lambda host: host.on_event(lambda *it: self.heard.append(it)),
            ],
            store=folder / "bank.db",
        )

    async def talk(self, *replies, **options):
        self.model.replies.extend(replies)
        await self.agent.run("Go", session="s", **options)

    async def evaluate(self, *replies, **case):
        async def traces():
            sessions = await self.agent.open_store.sessions()
            return sessions, len(self.heard), self.audit.read_text(), [*self.effects]

        before = await traces()
        self.model.replies.extend(replies)
        run = await seen(self.agent, **{"saved": self.agent.session("s")} | case)
        assert await traces() == before
        assert not self.model.replies
        return run


@pytest.fixture
async def bank(tmp_path):
    bank = Bank(tmp_path)
    async with bank.agent:
        await bank.talk("Hello.")
        await bank.talk(made("balance", account="a"), made("pay", cents=5), "Paid.")
        yield bank


async def test_a_request_waits_unless_the_case_decides_it(bank):
    run = await bank.evaluate(made("pay", cents=1), saved=None, user="Pay")
    assert [it.tool for it in run.result.pending] == ["pay"]
    run = await bank.evaluate(
        made("pay", cents=1), "Sorry.", saved=None, user="Pay", approver=lambda _: "Not today."
    )
    assert "Not today." in run.calls[0].result


async def test_a_saved_session_answers_as_it_did_then(bank):
    bank.balance = 95
    again = [made("balance", account="a"), made("balance", account="b"), made("pay", cents=5)]
    run = await bank.evaluate(*again, "Done.")
    assert [call.result for call in run.calls] == ["100", "95", "Payment 1"]
    assert run.transcript[:3] == [("user", "Go"), ("assistant", "Hello."), ("user", "Go")]


@pytest.mark.parametrize(("step", "history"), [(1, 1), (2, 3), (3, 5), (4, 7), (-1, 7), (-4, 1)])
async def test_a_session_is_cut_at_any_step(bank, step, history):
    export = await export_session(bank.agent.open_store, "s")
    run = await bank.evaluate("New.", "More.", saved=export, step=step, user="And?")
    assert len(bank.model.requests[-2].messages) == history
    assert ([it.text for it in run.results], run.calls) == (["New.", "More."], [])


async def test_steps_before_the_cut_are_not_charged(bank):
    bank.model.replies.append("New.")
    case = Case("it", checks=[anything], saved=bank.agent.session("s"), step=-1)
    assert (await Suite(bank.agent, [case]).run()).outcomes[0].steps == 1


@pytest.mark.parametrize("step", [0, 5, -5])
async def test_a_step_that_the_session_lacks_is_refused(bank, step):
    assert (
        "has 4 steps"
        in (await problems(bank.agent, anything, saved=bank.agent.session("s"), step=step))[0]
    )


async def test_an_empty_export_is_not_taken_for_a_live_case(bank):
    bank.model.replies.extend([made("wire", cents=1), "Sent."])
    assert "Error" in (await problems(bank.agent, anything, saved=b""))[0]
    assert bank.effects == [5]


async def test_no_new_side_effect_runs_from_a_saved_session(bank):
    run = await bank.evaluate(
        *(made("pay", cents=5), made("pay", cents=5), made("wire", cents=1)),
        *(made("clerk", task="Write"), made("mail", to="a", text="Hi"), "Failed."),
        *(made("transfer_to_post"), made("mail", to="b", text="Hi"), "Failed."),
    )
    assert [(it.agent, it.name) for it in run.calls if "was not run" in it.result] == [
        *(("agent", "pay"), ("agent", "wire"), ("clerk", "mail"), ("post", "mail"))
    ]


async def test_a_sub_agents_effect_is_answered_though_it_is_reworded(bank):
    await bank.talk(made("clerk", task="Write"), made("mail", to="a", text="Hi"), "Ok.", "Done.")
    run = await bank.evaluate(
        made("clerk", task="Do write"), made("mail", to="a", text="Hello"), "Ok.", "Done."
    )
    assert run.calls[1].result == "Sent."


async def test_an_unknown_outcome_comes_again_and_guards_its_repeat(bank):
    await bank.talk(made("wire", cents=7), "Unsure.")
    run = await bank.evaluate(
        made("wire", cents=7),
        made("wire", cents=7),
        "Unsure.",
        approver=lambda request: request.reason,
    )
    assert "Outcome unknown" in run.calls[0].result
    assert "may already have had its effect" in run.calls[1].result


async def test_a_call_that_was_rejected_is_rejected_again(bank):
    bank.model.replies.extend([made("pay", cents=900), "No.", made("pay", cents=900), "No."])
    await bank.agent.session("s", approver=lambda _: "Too much.").run("Pay")
    assert "Too much." in (await bank.evaluate()).calls[0].result


async def test_a_scripts_calls_are_answered_from_the_log():
    paid = []

    def pay(cents: int) -> int:
        paid.append(cents)
        return 40 + len(paid)

    scripts = ["await pay(cents=3)", "1 + await pay(cents=3)", "await pay(cents=4)"]
    first, second, third = (made("run_code", code=code) for code in scripts)
    model = ScriptedModel(first, "Done.", second, third, "Done.")
    async with Agent(model, tools=[pay], plugins=[CodeMode()], store="memory") as agent:
        await agent.run("Pay", session="s")
        run = await seen(agent, saved=agent.session("s"))
    assert (paid, run.calls[0].result) == ([3], "42")
    assert [call.is_error for call in run.calls if call.name == "pay"] == [False, True]


async def test_a_saved_workflow_repeats_no_step():
    paid = []

    def pay(cents: int) -> int:
        paid.append(cents)
        return 77

    clerk = Agent(Obedient(), name="clerk", tools=[pay])

    async def settle(flow, order: str) -> str:
        second = await flow.run(clerk, 'pay {"cents": 2}')
        return f"{await flow.call(pay, cents=1)} {second.text}"

    async with Workflow(settle, store="memory") as workflow:
        await workflow.run("order", session="s")
        run = await seen(workflow, saved=workflow.session("s"))
    assert (paid, run.result.output) == ([2, 1], "77 77")


async def test_memory_is_answered_from_the_log_and_never_written():
    search, remember = (
        made("search_memory", query="kettle"),
        made("update_memory", action="remember", fact="Tea."),
    )
    model = ScriptedModel("Sorry.", search, "I know.", search, "I know.", remember, "Noted.")
    async with Agent(model, plugins=[Memory(single_user=True)], store="memory") as agent:
        await agent.run("My kettle broke", session="old")
        await agent.run("Guess what broke", session="s")
        assert "My kettle broke" in (await seen(agent, saved=agent.session("s"))).calls[0].result
        assert not (await seen(agent, user="I like tea")).calls[0].is_error
        assert await agent.services["memory"].facts() == []


async def test_a_turn_that_failed_goes_on_for_its_principal_in_every_repeat():
    @tool(read_only=True)
    def who(context: Context) -> str:
        return context.principal.id

    agent = Agent(ScriptedModel(), tools=[who], store="memory")
    with pytest.raises(ModelError):
        await agent.run("who {}", session="s", principal=Principal("ada", ["tools:*"]), deps=1)
    checks = [lambda run: run.result.text == "ada"]
    case = Case("it", "who {}", checks, saved=agent.session("s"))
    await Suite(agent.replace(model=Obedient()), [case], repeat=2).run()


async def test_an_interrupted_evaluation_goes_on_and_retries_only_errors(tmp_path):
    hanging = asyncio.Event()

    def hang(request):
        hanging.set()
        return asyncio.Future()

    model = ScriptedModel("good", "bad", ModelError("Down"), hang)
    cases = [Case(name, name, [lambda run: run.result.text == "good"]) for name in "abcd"]
    suite = Suite(Agent(model), cases, concurrency=1, threshold=0)
    task = asyncio.create_task(suite.run(out=tmp_path))
    await hanging.wait()
    task.cancel()
    await asyncio.wait([task])
    with (tmp_path / "runs.jsonl").open("a") as file:
        file.write('{"case": "d", "num')
    with pytest.raises(ConfigError, match="Resume it"):
        await suite.run(out=tmp_path)
    model.replies.extend(["good", "good"])
    assert (await suite.run(out=tmp_path, resume=True)).pass_rate == 0.75
    assert [it.messages[0].text for it in model.requests[4:]] == ["c", "d"]
    assert (await suite.run(out=tmp_path, resume=True)).pass_rate == 0.75

    model.replies.extend(["bad"] * 4)  # Without `resume`, no old result stands in for a new one.
    again = await suite.run(out=tmp_path, baseline=tmp_path)
    assert again.changes == dict.fromkeys("acd", (1, 0))
    assert json.loads((tmp_path / "report.json").read_text())["pass_rate"] == 0


def test_the_figures():
    evaluation = evaluated(a="++++", b="++--", c="----")
    assert evaluation.pass_k == pytest.approx({1: 1 / 2, 2: 7 / 18, 3: 1 / 3, 4: 1 / 3})
    assert evaluated(a="-" * 10).interval == pytest.approx((0, 0.2775), abs=1e-4)
    once, often = (evaluated(a="+" * n, b="-" * n) for n in (1, 50))
    assert once.interval == often.interval


def test_two_evaluations_are_compared_case_by_case():
    before = evaluated(same="+-", worse="++", gone="+")
    after = evaluated(before.cases, same="-+-+", worse="+-", new="-")
    assert after.changes == {"worse": (1, 0.5), "gone": (1, None), "new": (None, 0)}
    assert "worse, from 100% to 50%" in str(after)


async def test_text_stays_text_in_the_page_and_the_terminal(tmp_path):
    text = '</summary></dd><img src=x><script>1</script>"&amp;[/bold]\x1b[2J'
    suite = Suite(Agent(Obedient()), [Case(text, text, [lambda _: text])])
    evaluated(**{text: "+"}).write(tmp_path)
    assert "\x1b" not in str(await suite.run(out=tmp_path, baseline=tmp_path, check=False))
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    assert not tags & {"img", "script"}
    assert "".join(texts).count(text[:-4]) == 7


@pytest.mark.parametrize(
    ("cases", "options", "words"),
    [
        ([], {}, "needs cases"),
        ([Case("a", "Hi", [anything])], {"threshold": 90}, "0 to 1"),
        ([Case("a", "Hi", [anything])], {"repeat": 0}, "1 or more"),
        ([Case("a", "Hi", [anything])] * 2, {}, "name of its own"),
        ([Case("a", "Hi")], {}, "each with `checks`"),
    ],
)
def test_a_suite_that_would_mislead_is_refused(cases, options, words):
    with pytest.raises(ConfigError, match=words):
        Suite(Agent(Obedient()), cases, **options)
