"""Calls through each text format and back, however the stream is cut."""

import json
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import (
    ArgumentsDelta,
    BlockEnd,
    BlockStart,
    Message,
    Reasoning,
    ReasoningDelta,
    Reply,
    Text,
    TextDelta,
    ToolCall,
    ToolSpec,
)
from treadle.models.request import Request
from treadle.models.strategies import get_strategy

SCHEMA = {
    "type": "object",
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer", "default": 1},
        "b": {"type": "boolean"},
        "l": {"$ref": "#/$defs/List"},
        "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "a": {},
    },
    "$defs": {"List": {"type": "array"}},
}
TOOLS = (ToolSpec("f", "", SCHEMA), ToolSpec("free", "", {"type": "object"}))
every_format = pytest.mark.parametrize("strategy", ["xml", "natural", "hybrid"])


def written(strategy, arguments, name="f"):
    message = Message("assistant", (ToolCall("text_1", name, arguments),))
    return get_strategy(strategy).encode(Request(messages=[message], tools=TOOLS)).messages[0].text


def read(strategy, text, sizes=(1,), after=()):
    """Stream a reply, and check that listeners saw just what the finished reply holds."""
    events, at = [], 0
    reader = get_strategy(strategy).reader(Request(messages=[], tools=TOOLS), events.append)
    for size in cycle(sizes):
        if at >= len(text):
            break
        reader.feed(TextDelta(text[at : at + size]))
        at += size
    reply = reader.finish(Reply((Text(text), *after)))
    assert "".join(event.text for event in events if type(event) is TextDelta) == reply.text
    assert [json.loads(event.text) for event in events if type(event) is ArgumentsDelta] == [
        call.arguments
        for call in reply.tool_calls
        if call.arguments is not None and call not in after
    ]
    started = [event.index for event in events if type(event) is BlockStart]
    assert started == [event.index for event in events if type(event) is BlockEnd]
    return reply


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


FRAGMENTS = [
    *'\n\r\t "`\\<>[]{}:&',
    *("<tool_call", '<tool_call name="f">', "</tool_call>", "<tool_result", "<tool_call>"),
    *('<parameter name="s">', "</parameter>", "<![CDATA[", "]]>", "&lt;", "<s>", "</s>"),
    *("[action: f]", "[/action]", "[result:", "```", "```py", "s: ", "null", "1", "true", "x"),
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=5
)
typed = st.fixed_dictionaries(
    {},
    optional={
        "s": texts,
        "n": st.integers(),
        "b": st.booleans(),
        "l": st.lists(values, max_size=2),
        "o": st.none() | texts,
        "a": values,
    },
)
chunkings = st.lists(st.integers(1, 40), min_size=1, max_size=5)


@every_format
@given(first=typed, second=st.dictionaries(st.text(max_size=20), values), sizes=chunkings)
def test_any_arguments_survive_the_round_trip(strategy, first, second, sizes):
    text = f"Before.\n{written(strategy, first)}\n{written(strategy, second, 'free')}\nAfter."
    reply = read(strategy, text, sizes)
    assert json.dumps(calls(reply)) == json.dumps([("f", first), ("free", second)])
    assert (reply.text, reply.finish_reason) == ("Before.\nAfter.", "tool_calls")


@every_format
@given(text=st.lists(texts, max_size=4).map("".join), sizes=chunkings)
def test_any_text_reads_the_same_however_it_is_cut(strategy, text, sizes):
    cut, whole = read(strategy, text, sizes), read(strategy, text, [len(text)])
    assert (cut.text, calls(cut)) == (whole.text, calls(whole))


@every_format
def test_half_written_markup_is_a_cut_off_call(strategy):
    markup = written(strategy, {"s": "rm -rf build\necho done", "l": [1, 2]})
    for end in range(5, len(markup)):
        reply = read(strategy, "Now. " + markup[:end])
        assert [(call.arguments, call.cut_off) for call in reply.tool_calls] == [(None, True)]
        assert reply.text == "Now. "


@every_format
@pytest.mark.parametrize("unit", ["x", "<", "[", "`", " ", "\n", "<tool_call ", "]]>", '"\\'])
def test_a_long_repetitive_value_arrives_in_small_chunks(strategy, unit):
    arguments = {"s": unit * 20_000}
    assert calls(read(strategy, written(strategy, arguments), [50])) == [("f", arguments)]


@every_format
@pytest.mark.parametrize(
    "text", ["a < b, x[0] <", "```py\nprint(1)\n```", "Use the <tool_call> tag.", "[actions] `"]
)
def test_prose_that_resembles_markup_is_left_alone(strategy, text):
    assert read(strategy, text).parts == (Text(text),)


@every_format
def test_a_call_that_is_quoted_inline_is_not_made(strategy):
    text = f"I will not write `{written(strategy, {})}`."
    assert read(strategy, text).parts == (Text(text),)


@every_format
def test_a_fence_around_calls_goes_with_them_but_that_of_earlier_code_stays(strategy):
    call = written(strategy, {})
    reply = read(strategy, f"```py\nx\n```\n{call}\n```xml\n{call}\n{call}\n```\nDone.")
    assert (reply.text, len(reply.tool_calls)) == ("```py\nx\n```\nDone.", 3)


@pytest.mark.parametrize(
    ("strategy", "result"), [("xml", '<tool_result name="f">1'), ("natural", "[result: f]\n1")]
)
def test_a_made_up_result_is_dropped_with_all_that_rests_on_it(strategy, result):
    call = written(strategy, {})
    reply = read(strategy, f"{call}\n{result}\nIt worked.\n{call}")
    assert (reply.text, calls(reply)) == ("", [("f", {})])


def xml(body):
    return "xml", f'<tool_call name="f">{body}</tool_call>'


def action(body):
    return "natural", f"[action: f]\n{body}\n[/action]"


CODE = 'if a < b && c:\n    print("&lt;</b>")  \n'
NESTED = '<parameter name="x">1</parameter>\n<parameter name="y"/>'


@pytest.mark.parametrize(
    ("markup", "arguments"),
    [
        (xml(f'<parameter name="s">{CODE}</parameter>'), {"s": CODE}),
        (xml(f'\n  <parameter name="s">\n{CODE}\n  </parameter>\n'), {"s": CODE}),
        (xml(f'<parameter name="s">{NESTED}</parameter>'), {"s": NESTED}),
        (xml("<parameter name='s'>007</parameter><n> 7 </n>"), {"s": "007", "n": 7}),
        (xml("<b>True</b><l>['a', 2,]</l><o>null</o>"), {"b": True, "l": ["a", 2], "o": None}),
        (xml("<n>1,000</n><l>[1, 2</l>"), {"n": "1,000", "l": "[1, 2"}),
        (
            xml("<l>[New York, Oslo]</l><n>[10*100]</n>"),
            {"l": ["New York", "Oslo"], "n": "[10*100]"},
        ),
        (xml('{"n": 2}'), {"n": 2}),
        (("xml", "<TOOL_CALL name=f />"), {}),
        (("xml", '<tool_call>\n{"name": "f", "arguments": {"n": 2}}\n</tool_call>'), {"n": 2}),
        (xml("<n>1</n><n>2</n>"), None),
        (xml("<s>half</s> of it</s>"), None),
        (action(f"s:\n```python\n{CODE}\n```\nn: 2"), {"s": CODE, "n": 2}),
        (action("s: ```\nRun:\n```sh\nls\n```\n```"), {"s": "Run:\n```sh\nls\n```"}),
        (action('- s: "Paris"\n\n- n: "3"\no:'), {"s": "Paris", "n": 3, "o": ""}),
        (action('l: [\n  {"a": "]"},\n  2\n]\nb: false'), {"l": [{"a": "]"}, 2], "b": False}),
        (action("s: [draft: 10:30\nn: 1"), {"s": "[draft: 10:30", "n": 1}),
        (action("s: Dear Ann,\nthank you"), None),
        (action("s: Dear Ann,\nPS: thank you"), None),
        (action("s:\n```\nRun:\n```\nls\n```\n```"), None),
    ],
)
def test_markup_as_models_write_it_is_read_rightly_or_not_at_all(markup, arguments):
    reply = read(*markup)
    assert (calls(reply), reply.text) == ([("f", arguments)], "")


def test_hybrid_takes_a_call_once_though_it_is_made_both_ways():
    native = ToolCall("call_1", "f", {"s": "Paris", "b": "true", "n": 1, "o": None})
    text = written("xml", {"s": "Paris", "b": True}) + written("xml", {"s": "Rome"})
    reply = read("hybrid", text, after=[native])
    assert calls(reply) == [("f", {"s": "Rome"}), ("f", native.arguments)]


def test_prose_is_shown_at_once_and_a_call_is_announced_before_it_ends():
    events = []
    reader = get_strategy("xml").reader(Request(messages=[], tools=TOOLS), events.append)
    for event in (BlockStart(0, "reasoning"), ReasoningDelta("Hm."), BlockEnd(0)):
        reader.feed(event)
    for event in (
        BlockStart(1, "text"),
        TextDelta("a < b <tool", 1),
        TextDelta("_call name=f>", 1),
    ):
        reader.feed(event)
    assert events[3:] == [
        BlockStart(1, "text"),
        TextDelta("a < b ", 1),
        BlockEnd(1),
        BlockStart(2, "call", "f"),
    ]


def test_markup_may_span_parts_and_their_state_is_kept():
    reader = get_strategy("xml").reader(Request(messages=[], tools=TOOLS), None)
    thought = Reasoning('<tool_call name="f"/>', {"signature": "a"})
    parts = (thought, Text("<tool_call na", {"signature": "b"}), Text('me="f"/>'))
    reply = reader.finish(Reply(parts))
    assert reply.parts[:2] == (thought, Text("", {"signature": "b"}))
    assert calls(reply) == [("f", {})]
