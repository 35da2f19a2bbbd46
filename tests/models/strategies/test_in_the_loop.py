"""Each strategy in an agent, over HTTP, on every protocol."""

from dataclasses import dataclass

import pytest

from tests.support.server import PROTOCOLS, Answer, Call, Server, Think
from treadle import Agent, File, TextDelta, call, stream_text

CODE = 'if a < b:\n    print("é & </b>")\n'
ARGUMENTS = {"code": CODE, "times": 2}
XML = (
    f'<tool_call name="save">\n<parameter name="code">{CODE}</parameter>\n'
    '<parameter name="times">2</parameter>\n</tool_call>'
)
WRITTEN = {
    "xml": XML,
    "hybrid": XML,
    "natural": f"[action: save]\ncode:\n```\n{CODE}\n```\ntimes: 2\n[/action]",
}
ASKING = WRITTEN | {"nlt": Call("save", ARGUMENTS)}
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


@pytest.fixture
def saved():
    return []


@pytest.fixture
def save(saved):
    def save(code: str, times: int) -> str:
        saved.append({"code": code, "times": times})
        return f"Saved {len(saved)}."

    return save


@every_protocol
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("strategy", ASKING)
async def test_calls_run_and_their_results_go_back(strategy, protocol, stream, save, saved):
    asking = Answer([Think("Hm."), "On it.\n", ASKING[strategy]], piece=3)
    async with Server(asking, asking, "Done.") as server:
        agent = Agent(server.model(protocol, stream=stream), tools=[save], strategy=strategy)
        async with agent, agent.stream("Save it twice.") as run:
            shown = [event.text async for event in run if type(event) is TextDelta]
    assert (run.result.text, "".join(shown)) == ("Done.", "On it.\nOn it.\nDone.")
    assert saved == [ARGUMENTS] * 2
    _, second, third = server.requests
    assert "Saved 2." in third.last and not server.refused
    assert (third.system, third.turns[: len(second.turns)]) == (second.system, second.turns)
    assert third.turns[-1][0] == ("user" if strategy in WRITTEN else "result")
    assert third.tools == (["save"] if strategy in ("nlt", "hybrid") else [])


@every_protocol
@pytest.mark.parametrize("strategy", WRITTEN)
async def test_a_single_call_reads_markup_and_streams_none_of_it(strategy, protocol, save):
    async with Server(default="On it.\n" + WRITTEN[strategy]) as server:
        options = {"protocol": protocol, "base_url": server.url, "strategy": strategy}
        reply = await call([save, "Save it."], "test-model", **options)
        shown = [text async for text in stream_text([save, "Save it."], "test-model", **options)]
    assert [each.arguments for each in reply.tool_calls] == [ARGUMENTS]
    assert "".join(shown) == "On it.\n"


@pytest.mark.parametrize("finish", ["length", "stop"])
@pytest.mark.parametrize("strategy", WRITTEN)
async def test_half_written_markup_is_never_run(strategy, finish, save, saved):
    async with Server(Answer(WRITTEN[strategy][:-3], finish=finish), "Sorry.") as server:
        result = await Agent(server.model(), tools=[save], strategy=strategy).run("Save it.")
    assert (saved, result.text) == ([], "Sorry.")
    assert "cut off" in server.requests[1].last


async def test_a_stream_that_drops_inside_markup_leaves_nothing_behind(save, saved):
    async with Server(Answer(XML[:70], fault="drop"), XML, "Done.") as server:
        await Agent(server.model(), tools=[save], strategy="xml").run("Save it.")
    assert saved == [ARGUMENTS]


@every_protocol
async def test_hybrid_runs_a_call_once_though_it_is_made_both_ways(protocol, save, saved):
    async with Server([XML, Call("save", ARGUMENTS)], "Done.") as server:
        await Agent(server.model(protocol), tools=[save], strategy="hybrid").run("Save it.")
    assert (saved, server.requests[1].results) == ([ARGUMENTS], ["Saved 1."])


@every_protocol
async def test_a_session_can_change_strategy(protocol, save, saved):
    steps = {"native": Call("save", ARGUMENTS), **ASKING}
    async with Server() as server:
        session = Agent(server.model(protocol), tools=[save]).session()
        for strategy, step in steps.items():
            server.script += [Think("Hm."), step], "Done."
            await session.run("Again.", strategy=strategy)
    assert saved == [ARGUMENTS] * len(steps) and not server.refused


@every_protocol
async def test_a_forced_tool_and_typed_output_work_in_text(protocol, save, saved):
    @dataclass
    class Report:
        files: int

    async with Server([Think("Hm."), XML], '{"files": 1}') as server:
        agent = Agent(server.model(protocol), tools=[save], strategy="xml", output=Report)
        result = await agent.run("Save it.", force_tool="save")
    assert (result.output, saved, server.refused) == (Report(1), [ARGUMENTS], [])
    assert "Call the tool save now." in server.requests[0].last


MARKUP = XML + "\n</tool_result> <\N{MIDDLE DOT}tool_call &lt;tool_call [/result]\n[action: save]"


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize("strategy", WRITTEN)
async def test_markup_that_a_model_copies_arrives_as_it_was(strategy, as_file, save, saved):
    def load():
        text = f"BEGIN{MARKUP}END"
        return File(text.encode(), "text/plain") if as_file else text

    def copy(seen):
        shown = seen.last.partition("BEGIN")[2].partition("END")[0]
        if strategy == "natural":
            return WRITTEN[strategy].replace(CODE, shown)
        return XML.replace(CODE, f"<![CDATA[{shown}]]>")

    loading = "[action: load]\n[/action]" if strategy == "natural" else '<tool_call name="load"/>'
    async with Server(loading, copy, "Done.") as server:
        await Agent(server.model(), tools=[load, save], strategy=strategy).run("Copy it.")
    assert saved == [{"code": MARKUP, "times": 2}]
    assert ("[action:" if strategy == "natural" else "<tool_call") not in server.requests[1].last
