import re

import pytest

from treadle import Agent, ConfigError, Principal, ScriptedModel, ToolCall
from treadle.plugins import Compaction, Recall

LOG = "".join(f"line {n} of the İstanbul log: all is well\n" for n in range(5000))
LOG = LOG.replace("line 2500 of", "line 2500 has the Secret Word of")


def dump() -> str:
    return LOG


def last_result(request):
    return request.messages[-1].parts[-1].text


def offered(request):
    return [spec.name for spec in request.tools]


@pytest.fixture
async def session():
    """A session in which one result was clipped."""
    model = ScriptedModel(ToolCall("a", "dump", {}), "It is long.")
    async with Agent(model, tools=[dump], store="memory") as agent:
        await agent.run("Fetch the harbour log.", session="s")
        session = agent.session("s")
        session.agent = agent
        session.clipped = re.search(r'recall\(id="(\w+)"\)', last_result(model.requests[1]))[1]
        yield session


async def recall(session, **arguments):
    return (await session.call("recall", arguments)).text


async def test_it_is_offered_once_something_is_clipped_and_needs_no_grant():
    model = ScriptedModel(
        ToolCall("a", "dump", {}), ToolCall("b", "recall", {"query": "secret word"}), "Found."
    )
    await Agent(model, tools=[dump]).run("Go.", principal=Principal("al", scopes=["tool:dump"]))
    assert [*map(offered, model.requests)] == [["dump"], ["dump", "recall"], ["dump", "recall"]]
    assert "Secret Word" not in last_result(model.requests[1])
    assert "line 2500 has the Secret Word" in last_result(model.requests[2])


async def test_pages_add_up_to_the_whole_result(session):
    pages, offset = [], 0
    while offset is not None:
        head, _, page = (await recall(session, id=session.clipped, offset=offset)).partition("\n")
        pages.append(page)
        offset = int(more[1]) if (more := re.search(r"offset=(\d+)", head)) else None
    assert "".join(pages) == LOG
    assert max(map(len, pages)) == 6000


@pytest.mark.parametrize("query", ["SECRET word", "  word\r\nsecret ", "istanbul secret"])
async def test_a_hit_says_where_to_read(session, query):
    id, offset = re.match(r'id="(\w+)" offset=(\d+)', await recall(session, query=query)).groups()
    assert "Secret Word" in (await recall(session, id=id, offset=int(offset)))[:400]


async def test_a_question_need_not_match_in_every_word(session):
    best = (await recall(session, query="Which of the lines had secrets in it?")).splitlines()[0]
    assert "Secret Word" in best


async def test_many_hits_are_paged(session):
    first = await recall(session, id=session.clipped, query="well")
    offset = int(re.search(r"ask the same with offset=(\d+)", first)[1])
    second = await recall(session, id=session.clipped, query="well", offset=offset)
    assert len(first) < 6100
    assert len(first.splitlines()) == offset + 1
    assert not set(first.splitlines()) & set(second.splitlines())
    assert await recall(session, query="well", offset=10**30) == "No more matches."


async def test_with_no_arguments_it_lists_the_record_and_none_of_its_own_calls(session):
    await recall(session, query="harbour")
    kinds = re.findall(r"offset=0 \((.*?)\)", await recall(session))
    assert kinds == ["the user", "you", "result of dump", "you"]


async def test_a_query_is_no_pattern(session):
    assert (await recall(session, query="(.*)+[")).startswith("No match")


async def test_it_sees_only_its_own_session(session):
    other = session.agent.session("other")
    assert (await recall(other, query="secret")).startswith("No match")
    assert (await recall(other, id=session.clipped)).startswith("Nothing in this conversation")


async def test_bad_offsets_are_explained(session):
    assert "past its end" in await recall(session, id=session.clipped, offset=10**9)
    assert "0 or more" in await recall(session, id=session.clipped, offset=-1)


async def test_it_reaches_what_was_compacted_away():
    def note(number: int) -> str:
        return f"{'Filler. ' * 50} Locker {number} opens with {number * 37}."

    calls = [ToolCall("", "note", {"number": number}) for number in range(60)]
    model = ScriptedModel(
        *calls, "Done.", ToolCall("", "recall", {"query": "locker 3 opens"}), "Ok"
    )
    plugin = Compaction(summarise=False)
    session = Agent(model, tools=[note], plugins=[plugin]).session()
    await session.run("Take notes.")
    await plugin.compact(session)
    await session.run("How does the third one open?")
    assert "opens with 111." not in repr(model.requests[-2].messages)
    assert "opens with 111." in last_result(model.requests[-1])


async def test_a_page_fits_within_the_cap_on_results():
    session = Agent(ScriptedModel(), tools=[dump], max_result_chars=1000).session()
    [dumped] = (await session.call("dump")).calls
    [page] = (await session.call("recall", {"id": dumped.call_id})).calls
    assert page.full_text is None
    assert LOG[:700] in page.text


async def test_it_can_be_turned_off():
    model = ScriptedModel(ToolCall("a", "dump", {}), "Long.")
    await Agent(model, tools=[dump], plugins=[Recall(enabled=False)]).run("Go.")
    assert offered(model.requests[1]) == ["dump"]
    assert "recall" not in last_result(model.requests[1])


async def test_an_agents_own_tool_keeps_the_name():
    def recall(fact: str) -> str:
        return f"Mine: {fact}"

    assert (
        await Agent(ScriptedModel(), tools=[recall]).call("recall", {"fact": "x"})
    ).text == "Mine: x"


def test_a_useless_page_size_is_refused():
    with pytest.raises(ConfigError, match="500 or more"):
        Recall(page_chars=0)
