import asyncio
import json
import uuid
from contextlib import suppress
from datetime import datetime

import pytest

from treadle import (
    Agent,
    ConfigError,
    Model,
    ModelError,
    OutcomeUnknown,
    ProxyTool,
    StoreError,
    export_session,
    tool,
)
from treadle.plugins import Todos
from treadle.plugins.compaction import Compaction
from treadle.testing import fake_models, replay, replay_sync, tool_call

FIND, REFUND = tool_call("find", order="7"), tool_call("refund", order="7")


class Shop:
    def __init__(self):
        self.paid = []
        self.order = {"cents": 500, "due": "2020-05-01T10:00:00"}

    def agent(self, approval=True, tools=(), **options):
        @tool(read_only=True)
        def find(order: str) -> dict:
            return self.order | {"at": datetime.now(), "trace": uuid.uuid4()}

        @tool(approval=approval)
        def refund(order: str) -> str:
            self.paid.append(order)
            return f"Refund {len(self.paid)}"

        options = {"model": "gpt-5", "instructions": "Be kind.", "store": "memory"} | options
        return Agent(tools=[find, refund, *tools], **options)


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def saved(shop):
    session = shop.agent().session("alice")
    with fake_models([FIND, REFUND, "Refunded.", "Bye."]):
        await session.approve((await session.run("Refund 7")).pending[0].id)
        await session.run("Thanks")
    return session


async def test_an_unchanged_agent_passes_and_nothing_real_happens(shop, saved, tmp_path):
    heard = []

    def listener(host):
        host.on_audit(heard.append)
        host.on_event(lambda *news: heard.append(news))

    options = {"approver": heard.append, "on_approval": heard.append, "plugins": [listener]}
    report = await replay(shop.agent(store=tmp_path / "desk.db", **options), saved)
    assert report.summary == "Replayed 4 steps of session 'alice': 0 differences."
    assert "not checked: refund" in str(report)
    assert (shop.paid, heard, list(tmp_path.iterdir())) == (["7"], [], [])


async def test_an_export_replays_from_sync_code_as_people_save_it(shop, saved, tmp_path):
    data = await export_session(saved.store, saved.id)
    (file := tmp_path / "alice.json").write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    assert replay_sync(shop.agent(), file) and replay_sync(shop.agent(), data)
    assert replay_sync(shop.agent(), json.dumps(json.loads(data), sort_keys=True).encode())


async def test_a_changed_prompt_is_shown_once(shop, saved):
    report = await replay(shop.agent(instructions="Be brief."), saved, check=False)
    [problem] = report.problems
    assert problem.startswith("Agent 'agent', turn 1, step 1, request:")
    assert "- system: Be kind.\n+ system: Be brief.\n" in problem


@pytest.mark.parametrize(("field", "value"), [("cents", 499), ("due", "2020-05-02T10:00:00")])
async def test_a_changed_result_is_shown_unless_ignored(shop, saved, field, value):
    shop.order[field] = value
    with pytest.raises(AssertionError, match=rf"(?s)call 1 \(find\).*\+ ok: +\"{field}\".*{value}"):
        await replay(shop.agent(), saved)
    assert await replay(shop.agent(), saved, ignore=[f'"{field}": .*'])


async def test_a_tool_with_effects_runs_only_when_named(shop, saved):
    with pytest.raises(AssertionError, match=r"- ok: Refund 1\n\+ ok: Refund 2"):
        await replay(shop.agent(), saved, run=["refund"])


async def test_a_lost_approval_is_a_difference(shop, saved):
    with pytest.raises(AssertionError, match="- needs approval"):
        await replay(shop.agent(approval=False), saved)


async def test_what_nobody_approved_or_allowed_never_runs(shop):
    with fake_models([REFUND, "Done."] * 2):
        await (free := shop.agent(approval=False).session("a")).run("Go")
        await (denied := shop.agent(False, policies=[lambda *_: False]).session("b")).run("Go")
    with pytest.raises(AssertionError, match=r"\+ needs approval"):
        await replay(shop.agent(approver=lambda _: True), free, run=["refund"])
    with pytest.raises(AssertionError, match="would now be allowed"):
        await replay(shop.agent(approval=False), denied, run=["refund"])
    assert shop.paid == ["7"]


async def test_a_turn_that_now_ends_otherwise(shop, saved):
    with pytest.raises(AssertionError, match=r"- completed\n\+ failed at step 2\n\+ LimitReached"):
        await replay(shop.agent(max_steps=1), saved)

    def fussy(host):
        host.on_stop(lambda turn: "Say sorry.")

    with pytest.raises(AssertionError, match=r"no reply to this request\. Say sorry"):
        await replay(shop.agent(plugins=[fussy]), saved)


@pytest.mark.parametrize("last", [REFUND, ModelError("Down")])
async def test_an_unfinished_turn_must_get_as_far_as_it_did(shop, last):
    session = shop.agent().session("s")
    with fake_models([FIND, tool_call("find", order="8"), last]), suppress(ModelError):
        await session.run("Go")
    assert await replay(shop.agent(), session)
    with pytest.raises(AssertionError, match="failed at step 2"):
        await replay(shop.agent(max_steps=1), session)


async def test_sub_agents_are_replayed_and_their_effects_are_not(shop):
    def lead(**options):
        clerk = shop.agent(name="clerk", **options).as_tool()
        return Agent("gpt-5", instructions=lambda _: ["Delegate.", clerk], store="memory")

    script = {"agent": [tool_call("clerk", task="7"), "Done."], "clerk": [FIND, REFUND, "Sent."]}
    session = lead().session("s")
    with fake_models(script):
        await session.approve((await session.run("Go")).pending[0].id)
    assert "5 steps" in (await replay(lead(), session)).summary
    assert await replay(lead(), fork := await session.fork())
    assert "not checked: clerk" in str(
        await replay(lead(), await export_session(fork.store, fork.id))
    )
    with pytest.raises(AssertionError, match="Agent 'clerk', turn 1, step 1, request"):
        await replay(lead(instructions="Hurry."), await export_session(session.store, "s"))
    assert shop.paid == ["7"]


async def test_an_eventful_session_replays_with_no_false_difference(shop):
    def wire() -> str:
        raise OutcomeUnknown("The line dropped.")

    def dump() -> str:
        return "word " * 400

    async def steered(request):
        await session.steer("Also this")
        return "First part."

    async def cancelled(request):
        await session.cancel()
        await asyncio.Future()

    def todo(status):
        return tool_call("write_todos", todos=[{"text": "Refund", "status": status}])

    def recall(request):
        return tool_call("recall", id=request.messages[-1].parts[0].text.split('"')[1])

    tools = [wire, dump, ProxyTool("confirm", "Ask.", {}, read_only=True)]
    agent = shop.agent(tools=tools, plugins=[Todos()], max_result_chars=1000)
    session = agent.session("s")
    with fake_models() as fakes:
        fakes.script(steered, "Second part.", cancelled, ModelError("Down"))
        await session.run("Steer")
        await session.run("Cancel")
        with pytest.raises(ModelError):
            await session.run("Fail")
        fakes.script(REFUND, REFUND, "Not refunded.", tool_call("confirm"), "Confirmed.")
        await session.run("Withdraw")
        await session.reject((await session.run("Reject")).pending[0].id, "No.")
        await session.answer((await session.run("Client")).pending[0].id, "Yes")
        fakes.script(tool_call(wire), "Unsure.", tool_call(wire), "Unsure.")
        await session.resolve((await session.run("Doubt")).calls[0].call_id, "It failed.")
        await session.run("Again")
        await session.call("find", {"order": "7"})
        fakes.script(todo("pending"), "Early.", todo("completed"), tool_call(dump), recall, "Ok.")
        await session.run("Todos")
        fakes.script(tool_call("nothing"), REFUND)
        await session.run("Wait")
    assert "19 steps" in (await replay(agent, session)).summary
    assert shop.paid == []


async def test_compactions_take_no_scripted_reply_and_replay(shop):
    compaction = Compaction()
    agent = shop.agent(model=Model("gpt-5", context_window=4000), plugins=[compaction])
    session = agent.session("s")
    with fake_models(["Noted."] * 12) as fakes:
        for number in range(11):
            await session.run(f"Fact {number}: " + "word " * 400)
        fakes.script({"task": ["Remember the facts"]}, agent="compaction")
        await compaction.compact(session)
        await session.run("And?")
    assert sum(request.purpose == "compaction" for request in fakes.requests) > 1
    assert "Remember the facts" in fakes.requests[-1].messages[0].text
    assert await replay(agent, session)


async def test_control_characters_stay_text(shop, saved):
    report = await replay(shop.agent(instructions="\x1b[2J"), saved, check=False)
    assert r"+ system: \x1b[2J" in str(report)


async def test_bad_input_is_explained(shop, saved):
    agent = shop.agent()
    for source, options, message in [
        ("alice", {}, "agent.session"),
        (agent.session("nobody"), {}, "no turn to replay"),
        (saved, {"run": ["refnd"]}, "Did you mean 'refund'"),
        (saved, {"run": "refund"}, "takes a list"),
        (saved, {"ignore": ["("]}, "bad pattern"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await replay(agent, source, **options)
    with pytest.raises(StoreError, match="not a whole exported session"):
        await replay(agent, b"{}")


async def test_the_agent_keeps_its_own_store(tmp_path):
    async with Agent("gpt-5", store=tmp_path / "desk.db") as agent:
        with fake_models(["One.", "Two."]):
            await agent.run("Hi", session="before")
            await replay(agent, agent.session("before"))
            await agent.run("Hi", session="after")
    async with Agent("gpt-5", store=tmp_path / "desk.db") as later:
        assert {it.id for it in await later.sessions()} == {"before", "after"}
