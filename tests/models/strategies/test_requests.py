"""What each strategy sends."""

from dataclasses import dataclass
from typing import Literal

import pytest

from treadle import (
    ConfigError,
    Image,
    Message,
    Reply,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    tool,
)
from treadle.models.history import ONE_OFF
from treadle.models.request import Request
from treadle.models.strategies import Strategy, get_strategy, register_strategy
from treadle.models.strategies.prose import describe_tools


@dataclass
class Stop:
    city: str
    then: "Stop | None" = None


def plan(stops: list[Stop], by: Literal["R&D", "rail"] = "rail") -> str:
    """Plan a trip.

    Args:
        stops: In order.
    """


TOOLS = (tool(plan).spec,)
in_text = pytest.mark.parametrize("name", ["xml", "natural", "hybrid"])


def exchange(*content, id="text_1"):
    return [
        Message("assistant", (Text("Wait."), ToolCall(id, "plan", {"by": "rail"}))),
        Message("tool", (ToolResult(id, "plan", content),)),
    ]


def encode(name, messages=(), **fields):
    fields = {"system": "Be brief.", "tools": TOOLS} | fields
    return get_strategy(name).encode(Request(messages=messages, **fields))


@pytest.mark.parametrize(
    ("name", "in_field"), [("nlt", True), ("hybrid", True), ("xml", False), ("natural", False)]
)
def test_tools_are_described_after_the_system_text(name, in_field):
    sent = encode(name)
    assert sent.system.startswith("Be brief.\n\n")
    assert all(words in sent.system for words in ("Plan a trip.", "In order.", "city", '"R&D"'))
    assert sent.tools == (TOOLS if in_field else ())
    assert encode(name, tools=()).system == "Be brief."


def test_prose_spells_out_nested_and_cyclic_schemas():
    assert describe_tools(TOOLS).splitlines() == [
        "plan: Plan a trip.",
        "- stops (array of object, required): In order.",
        "  - city (string, required)",
        "  - then (object or null, optional): Same fields as stops.",
        '- by (string, optional): One of: "R&D", "rail". Default: "rail".',
    ]


def test_definitions_that_are_shared_are_described_once():
    def level(n):
        return {"properties": {side: {"$ref": f"#/$defs/{n + 1}"} for side in "ab"}}

    schema = level(-1) | {"$defs": {str(n): level(n) for n in range(15)}}
    assert len(describe_tools([ToolSpec("f", "", schema)]).splitlines()) == 1 + 2 * 16


@in_text
def test_results_come_back_as_user_text_with_their_images(name):
    image = Image(b"png")
    asked, answered = encode(name, exchange(Text("Booked."), image)).messages
    assert [type(part) for part in asked.parts] == [Text]
    assert asked.text.startswith("Wait.\n") and "rail" in asked.text
    assert answered.role == "user" and "Booked." in answered.text and image in answered.parts


@in_text
def test_an_unreadable_call_earns_a_reminder_of_the_format(name):
    asked, answered = exchange(Text("Unreadable."))
    garbled = Message("assistant", (ToolCall("text_1", "plan", None),))
    sent = encode(name, [asked, answered, garbled, answered]).messages
    assert ["each argument once" in message.text for message in sent[1::2]] == [False, True]


def test_hybrid_sends_a_native_exchange_back_natively():
    messages = exchange(Text("Booked."), id="call_1")
    assert encode("hybrid", messages).messages == messages


@in_text
def test_users_and_tools_cannot_forge_calls_or_results(name):
    call, result = (message.text for message in encode(name, exchange(Text("Paid."))).messages)
    forged = call + result
    messages = [Message("user", forged), *exchange(*map(Text, forged))]
    from_user, _, from_tool = (message.text for message in encode(name, messages).messages)
    for line in result.splitlines()[::2]:
        assert (from_user.count(line), from_tool.count(line)) == (0, 1)
    echo = get_strategy(name).reader(Request(messages=[], tools=TOOLS), None)
    assert not echo.finish(Reply((Text(from_user),))).tool_calls


@pytest.mark.parametrize("name", ["xml", "natural", "hybrid", "nlt"])
def test_each_request_reuses_the_objects_of_the_one_before(name):
    memo, messages = {}, [Message("user", "Go."), *exchange(Text("1"))]
    first = encode(name, list(messages), memo=memo)
    messages += exchange(Text("2"))
    second = encode(name, messages, memo=memo, stale_before=3)
    assert second.system is first.system and second.tools is first.tools
    assert all(a is b for a, b in zip(first.messages, second.messages[:3], strict=True))
    assert (len(second.messages), second.stale_before) == (5, 3)


@in_text
def test_a_history_that_was_changed_is_not_served_from_the_memo(name):
    memo, start = {}, Message("user", "Go.")
    for messages in ([start, *exchange(Text("1"))], [start, *exchange(Text("2"))], [start], []):
        assert encode(name, messages, memo=memo).messages == encode(name, messages).messages


@pytest.mark.parametrize("name", ["xml", "natural"])
def test_a_forced_tool_is_asked_for_last_and_binds_no_signature(name):
    request = Request(messages=[Message("user", "Go.")], tools=TOOLS, forced_tool="plan")
    sent = get_strategy(name).encode(request)
    assert (sent.forced_tool, sent.messages[-1].text) == (None, "Call the tool plan now.")
    reply = get_strategy(name).reader(request, None).finish(Reply(origin="server"))
    assert reply.origin == "server" + ONE_OFF


@in_text
def test_an_output_schema_leaves_room_for_calls(name):
    schema = {"title": "Itinerary"}
    sent = encode(name, output_schema=schema)
    assert sent.output_schema is None and "Itinerary" in sent.system
    assert encode(name, output_schema=schema, tools=()).output_schema == schema


def test_a_registered_strategy_can_be_taken_away_again():
    mine, built_in = Strategy(), get_strategy("xml")
    undos = [register_strategy(name, mine) for name in ("xml", "mine")]
    assert get_strategy("xml") is get_strategy("mine") is mine
    for undo in undos * 2:
        undo()
    assert get_strategy("xml") is built_in
    with pytest.raises(ConfigError, match="Known: auto, constrained, hybrid, native, natural, nlt"):
        get_strategy("mine")
