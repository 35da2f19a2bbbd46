"""A call has the arguments that the model wrote, wherever they arrive, or it cannot run."""

import json

import pytest

from tests.models.conversations import ask, chat_stream, fragment, read, sse
from tests.support.server import Call, Server, Verbatim
from treadle import Agent, Model, ModelError, ScriptedModel
from treadle.types import BlockStart, Reply, ToolCall, ToolSpec

WRITTEN = {"queue": "mail", "days": 7}
TEXT, FEWER, OTHER = json.dumps(WRITTEN), '{"queue": "mail"}', '{"queue": "all", "days": 7}'
FIELDS = {"queue": {"type": "string"}, "days": {"type": "integer"}}
PURGE = ToolSpec("purge", "", {"type": "object", "properties": FIELDS})


def runnable(reply):
    assert reply.tool_calls
    return [call.arguments for call in reply.tool_calls if call.name and call.arguments is not None]


def item(arguments="", id="1"):
    ids = {"id": f"fc{id}", "call_id": f"c{id}"}
    return {"type": "function_call", "name": "purge", "arguments": arguments, **ids}


def of_item(stage, *given):
    return {"type": f"response.output_item.{stage}", "output_index": 0, "item": item(*given)}


def delta(text, **place):
    place = place or {"output_index": 0, "item_id": "fc1"}
    return {"type": "response.function_call_arguments.delta", "delta": text, **place}


def closing(text):
    return {"type": "response.function_call_arguments.done", "item_id": "fc1", "arguments": text}


def completed(*output):
    return {"type": "response.completed", "response": {"status": "completed", "output": output}}


ADDED, DONE = of_item("added"), of_item("done")
RESPONSES = {
    "only in the closing event": ([ADDED, closing(TEXT), DONE], [WRITTEN]),
    "only in the opening item": ([of_item("added", TEXT), DONE], [WRITTEN]),
    "only in the response": ([ADDED, DONE, completed(item(TEXT))], [WRITTEN]),
    "before the item": ([delta(TEXT), ADDED, DONE], [WRITTEN]),
    "after the item": ([ADDED, DONE, closing(TEXT)], [WRITTEN]),
    "emptied at the end": ([ADDED, delta(TEXT), of_item("done", "{}")], [WRITTEN]),
    "fewer at the end": ([ADDED, delta(TEXT), of_item("done", FEWER)], [WRITTEN]),
    "a delta is lost": ([ADDED, delta(TEXT[:9]), closing(TEXT), DONE], [WRITTEN]),
    "announced twice": ([ADDED, ADDED, delta(TEXT), DONE], [WRITTEN]),
    "two calls at one index": (
        [ADDED, of_item("added", "", "2"), delta(TEXT), delta(OTHER, item_id="fc2")],
        [WRITTEN, json.loads(OTHER)],
    ),
    "with no index or id": ([ADDED, *(delta(c, item_id=None) for c in TEXT), DONE], [WRITTEN]),
    "finished twice": ([of_item("done", FEWER), of_item("done", TEXT)], [WRITTEN]),
    "contradicted": ([ADDED, delta(TEXT), of_item("done", OTHER)], []),
    "half of them, then none": ([ADDED, delta(TEXT[:9]), of_item("done", "{}")], []),
    "for no known call": ([ADDED, delta(TEXT, item_id="fc9"), DONE], []),
    "none were written": ([ADDED, closing("{}"), DONE], [{}]),
}


@pytest.mark.parametrize("case", RESPONSES)
async def test_responses(case):
    events, expected = RESPONSES[case]
    assert runnable(await read(sse(*events, completed()), "openai-responses")) == expected


async def test_stray_arguments_that_a_call_also_has_make_no_call_of_their_own():
    events = [ADDED, delta(TEXT, item_id="fc9"), of_item("done", TEXT), completed()]
    (call,) = (await read(sse(*events), "openai-responses")).tool_calls
    assert (call.name, call.arguments) == ("purge", WRITTEN)


def head(arguments="", index=0, id="a"):
    return fragment(arguments, "purge", index=index, id=id)


def repeated(arguments):
    return sse({"choices": [{"delta": {}, "message": head(arguments)}]})


def begun(*deltas):
    return sse(*({"choices": [{"delta": each}]} for each in deltas))


CHAT = {
    "only in the repeated message": (begun(head()) + repeated(TEXT) + chat_stream(), [WRITTEN]),
    "the whole call only there": (repeated(TEXT) + chat_stream(), [WRITTEN]),
    "contradicted there": (begun(head(TEXT)) + repeated(OTHER) + chat_stream(), []),
    "growing objects": (chat_stream(head(FEWER), head(TEXT)), [WRITTEN]),
    "after a placeholder": (chat_stream(head("{}", id=None), head(TEXT, id=None)), [WRITTEN]),
    "under a new id": (chat_stream(head(), head(TEXT, id="b")), [WRITTEN]),
    "under a new id and index": (chat_stream(head(), fragment(TEXT, index=1, id="b")), []),
    "all to the last call": (chat_stream(head(), head("", 1, "b"), *[fragment(TEXT)] * 2), []),
    "cut after two names": (chat_stream(head(), head("", 1, "b"), finish="length"), []),
    "cut after a placeholder": (chat_stream(head("{}"), finish="length"), []),
    "ended after the name": (begun(head()) + "data: [DONE]\n\n", []),
    "one name with two values": (chat_stream(head('{"days": 7, "days": 0}')), []),
    "one name twice, and a slip": (chat_stream(head("{days: 7, days: 0}")), []),
    "an escaped colon": (chat_stream(head(r'{"queue": "a\u003ab"}')), [{"queue": "a:b"}]),
    "none were written": (chat_stream(head()), [{}]),
}


@pytest.mark.parametrize("case", CHAT)
async def test_chat(case):
    body, expected = CHAT[case]
    assert runnable(await read(body)) == expected


async def test_a_tool_with_no_parameters_needs_no_finish_reason():
    ran = []

    def purge() -> None:
        ran.append("purge")

    async with Server(Verbatim(begun(head()) + "data: [DONE]\n\n"), "Done.") as server:
        await Agent(server.model(), tools=[purge]).run("Purge.")
    assert ran == ["purge"]


async def test_a_connection_that_breaks_between_a_name_and_its_arguments_fails_the_attempt():
    with pytest.raises(ModelError, match="broke"):
        await read(sse({"choices": [{"delta": head(), "finish_reason": "stop"}]}), then="drop")


def block(stage, arguments):
    content = {"type": "tool_use", "id": "t", "name": "purge", "input": arguments}
    return {"type": f"content_block_{stage}", "index": 0, "content_block": content}


def partial(text, index=0):
    return {"type": "content_block_delta", "index": index, "delta": {"partial_json": text}}


START, STOP = block("start", {}), {"type": "content_block_stop", "index": 0}
ANTHROPIC = {
    "at the start, then emptied": ([block("start", WRITTEN), partial("{}"), STOP], [WRITTEN]),
    "at the start and streamed": ([block("start", WRITTEN), STOP, partial(TEXT)], [WRITTEN]),
    "only at the stop": ([START, block("stop", WRITTEN)], [WRITTEN]),
    "announced twice": ([START, START, partial(TEXT), STOP], [WRITTEN]),
    "at another index": ([START, partial(TEXT, 1), STOP], []),
    "before the start": ([partial(TEXT), START, STOP], []),
    "contradicted": ([block("start", WRITTEN), partial(OTHER), STOP], []),
    "none were written": ([START, STOP], [{}]),
}


@pytest.mark.parametrize("case", ANTHROPIC)
async def test_anthropic(case):
    events, expected = ANTHROPIC[case]
    end = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}
    assert runnable(await read(sse(*events, end), "anthropic")) == expected


NAME, MORE = {"name": "purge"}, {"willContinue": True}
QUEUE = {"partialArgs": [{"jsonPath": "$.queue", "stringValue": "mail"}]}
DAYS = {"partialArgs": [{"jsonPath": "$.days", "numberValue": 7}]}
GEMINI = {
    "after a call that seemed whole": ([NAME, {"args": WRITTEN}], [WRITTEN]),
    "in two objects": (
        [NAME | MORE | {"args": {"queue": "mail"}}, {"args": {"days": 7}}],
        [WRITTEN],
    ),
    "name and id repeated": (
        [NAME | {"id": "a"} | each for each in (QUEUE | MORE, DAYS)],
        [WRITTEN],
    ),
    "name repeated": ([NAME | QUEUE | MORE, NAME | DAYS], []),
    "before the name": ([{"args": WRITTEN}, NAME], []),
    "under another id": ([NAME | {"id": "a"}, {"id": "b", "args": WRITTEN}], []),
    "with no path": ([NAME | {"partialArgs": [{"stringValue": "mail"}]}], []),
    "half a string": ([NAME | {"partialArgs": [QUEUE["partialArgs"][0] | MORE]}], []),
    "none were written": ([NAME | MORE, {}], [{}]),
}


@pytest.mark.parametrize("case", GEMINI)
async def test_gemini(case):
    calls, expected = GEMINI[case]
    chunks = [{"candidates": [{"content": {"parts": [{"functionCall": each}]}}]} for each in calls]
    end = {"candidates": [{"finishReason": "STOP"}]}
    assert runnable(await read(sse(*chunks, end), "gemini")) == expected


XML = f'<tool_call name="purge">{TEXT}</tool_call>'


@pytest.mark.parametrize(
    ("strategy", "answer", "expected"),
    [
        ("xml", '<tool_call name="purge" queue="mail"/>', []),
        ("xml", '<tool_call name="purge" queue="mail"></tool_call>', []),
        ("xml", '<tool_call name="purge"><parameter name="queue" value="a"/></tool_call>', []),
        ("xml", '<tool_call name="purge"/>\n<parameter name="days">7</parameter>', []),
        ("xml", '<tool_call>{"name": "purge", "arguments": {}, "days": 7}</tool_call>', []),
        ("xml", '<tool_call name="purge" id="a=1"/> Done.', [{}]),
        ("natural", "[action: purge]\nqueue: mail\n[/action]\ndays: 7", []),
        ("constrained", f'{{"reply": [{{"name": "purge", "parameters": {TEXT}}}]}}', [WRITTEN]),
        ("constrained", '{"reply": [{"name": "purge", "arguments": {}, "days": 7}]}', []),
        ("constrained", f'{{"reply": [{{"name": "purge"}}], "arguments": {TEXT}}}', []),
        ("hybrid", [XML, Call("purge", {})], [WRITTEN]),
        ("hybrid", [XML, Call("purge", {"days": 7})], [WRITTEN]),
        ("hybrid", ['<tool_call name="purge"/>', Call("purge", WRITTEN)], [WRITTEN]),
        ("hybrid", ['<tool_call name="purge" days="7"/>', Call("purge", {})], []),
    ],
)
async def test_text_strategies(strategy, answer, expected):
    async with Server(answer) as server:
        reply = await server.model(strategy=strategy).complete(ask(tools=(PURGE,)))
    assert runnable(reply) == expected


async def test_an_adapter_may_give_arguments_only_in_its_closing_reply():
    pieces = [BlockStart(0, "call", "purge"), Reply((ToolCall("a", "purge", WRITTEN),))]
    assert runnable(await Model(ScriptedModel(pieces)).complete(ask())) == [WRITTEN]


async def test_a_tool_waits_for_the_model_to_write_lost_arguments_again():
    purged = []

    def purge(queue: str = "all", days: int = 0) -> None:
        purged.append((queue, days))

    lost = Verbatim(sse(ADDED, delta(TEXT, item_id="fc9"), DONE, completed()))
    async with Server(lost, Call("purge", WRITTEN), "Done.") as server:
        await Agent(server.model("openai-responses"), tools=[purge]).run("Purge old mail.")
    assert purged == [("mail", 7)]
