"""Whatever a tool returns can be stored and sent."""

import itertools
import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import Agent, ScriptedModel, ToolError, tool
from treadle.testing import tool_call
from treadle.tools import ToolReturn
from treadle.tools.results import clip, to_content
from treadle.types import Content, File, Image, Source, Text

PNG = b"\x89PNG\r\n\x1a\n..."


@dataclass
class Customer:
    name: str
    ssn: str = "078-05-1120"
    friends: list = field(default_factory=list)


class Order(pydantic.BaseModel):
    total: Decimal
    on: date


class Unprintable:
    def __str__(self):
        raise ValueError("a secret")


def text(value, redact=()):
    [block] = to_content(value, redact)
    return block.text


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("é", "é"),
        (None, "(no output)"),
        (" \n", "(no output)"),
        (0, "0"),
        ([], "[]"),
        (b"\xef\xbb\xbfplain", "plain"),
        (b"\xff\x00", "[2 bytes of binary data]"),
        ("a\ud800b\0", "a\ufffdb\u2400"),
        ({"\ud800": [float("nan"), float("-inf")]}, '{"\ufffd":["NaN","-Infinity"]}'),
        ({(1, 2): {"b", "a"}, None: 2**70}, f'{{"[1,2]":["a","b"],"null":{2**70}}}'),
        (Order(total="1.50", on="2030-01-31"), '{"total":"1.50","on":"2030-01-31"}'),
        ((n for n in range(3)), "[0,1,2]"),
        (ToolReturn(Text("cited")), "cited"),
        (Image(), "[an empty image]"),
    ],
)
def test_a_result_becomes_text(value, expected):
    assert text(value) == expected


def test_a_database_row_keeps_its_column_names():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert text(db.execute("select 1 as id").fetchall()) == '[{"id":1}]'


def test_media_stay_media():
    assert to_content(["Look:", Image(PNG), {"n": 1}, b"%PDF-1.7"]) == (
        Text("Look:"),
        Image(PNG),
        Text('{"n":1}'),
        File(b"%PDF-1.7"),
    )
    assert to_content(PNG) == (Image(PNG, "image/png"),)


def test_results_without_an_end_get_one():
    everyone = [Customer(str(number)) for number in range(30)]
    for customer in everyone:
        customer.friends = list(everyone)
    assert text(everyone[0]).count('"name"') == 30
    assert "stopped after" in text(itertools.count())
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert "nested too deeply" in text(deep)


ANY_TEXT = st.text(st.characters(categories=["Cs", "Cc", "Ll", "Po"]))
LEAVES = st.none() | st.floats() | st.integers() | st.binary() | st.decimals() | ANY_TEXT
MEDIA = st.builds(Image, LEAVES, LEAVES, name=LEAVES) | st.builds(Text, LEAVES)


@given(
    st.recursive(LEAVES | MEDIA, lambda v: st.lists(v) | st.dictionaries(ANY_TEXT, v), max_leaves=8)
)
def test_any_result_survives_the_log(value):
    for redact in ((), ["a"]):
        try:
            content = to_content(value, redact)
        except ToolError:  # Media that were given numbers for bytes
            continue
        assert content
        assert (
            msgspec.json.decode(msgspec.json.encode(content), type=tuple[Content, ...]) == content
        )


RECORD = {"tags": ["a", ": "], "people": [{"name": "Ada", "SSN": {"digits": "078-05-1120"}}]}


@pytest.mark.parametrize(
    "value",
    [
        RECORD,
        [Customer("Ada")],
        repr(Customer("Ada")),
        str(RECORD),
        json.dumps(RECORD, indent=2),
        json.dumps(RECORD).encode("utf-8-sig"),
        json.dumps(RECORD)[:-6],
        f"Found:\r\n{json.dumps(RECORD)}\r\n{json.dumps(RECORD)}",
        {"body": json.dumps(RECORD)},
        [Text(json.dumps(RECORD))],
        ToolReturn(RECORD),
    ],
)
def test_declared_fields_never_reach_the_model(value):
    shown = text(value, ["ssn"])
    assert "078" not in shown
    assert "Ada" in shown


def test_only_declared_fields_are_hidden_in_a_result():
    assert text('{ "token": 1.50 }', ["ssn"]) == '{ "token": 1.50 }'


def test_sources_may_be_urls_or_dicts():
    cited = ToolReturn("x", ["https://a.example", {"url": "https://b.example", "title": None}])
    assert cited.sources == (Source("https://a.example"), Source("https://b.example"))


def test_clipping_keeps_the_head_and_the_tail():
    assert clip("short", 5, "More.") == "short"
    clipped = clip("head" + "." * 5_000_000 + "ft", 6, "Ask for more.")
    assert clipped == "head\n[5,000,000 characters left out. Ask for more.]\nft"


def test_a_returned_image_gets_the_type_that_its_bytes_show():
    assert to_content(Image(b"GIF89a...")) == (Image(b"GIF89a...", "image/gif"),)


class Card(pydantic.BaseModel):
    number: Annotated[str, pydantic.PlainSerializer(lambda it: it[-2:], when_used="json")]
    extra: Any = None


def test_a_json_serializer_masks_at_any_depth():
    assert text({"cards": [Card(number="4242")]}) == '{"cards":[{"number":"42","extra":null}]}'


def test_a_plain_dataclass_keeps_pydantics_masks():
    @dataclass
    class Annotates:
        pin: Annotated[str, pydantic.PlainSerializer(lambda _: "?", when_used="json")]

    @dataclass
    class Decorates:
        pin: str

        @pydantic.field_serializer("pin")
        def masked(self, pin):
            return "?"

    assert text([Annotates("1"), Decorates("2")]) == '[{"pin":"?"},{"pin":"?"}]'


def test_media_inside_data_stay_media_unless_they_are_redacted():
    scans = {"front": Image(PNG), "back": Card(number="", extra=File(b"%PDF-1.7"))}
    said, *media = to_content(scans)
    assert json.loads(said.text)["front"] == "[attachment 1]"
    assert media == [Image(PNG), File(b"%PDF-1.7")]
    assert to_content(scans, ["front"])[1:] == (File(b"%PDF-1.7"),)


def shared(hold):
    value = 0
    for _ in range(40):
        value = hold([value, value])
    return value


UNCONVERTIBLE = [
    object,
    lambda: [Unprintable()],
    lambda: shared(list),
    lambda: shared(lambda pair: Card(number="", extra=pair)),
    lambda: shared(lambda pair: Customer("", friends=pair)),
]


@pytest.mark.parametrize("make", UNCONVERTIBLE)
async def test_a_result_that_cannot_be_converted_is_not_ok_and_its_effect_is_not_repeated(make):
    runs = []

    def book(seat: int):
        runs.append(seat)
        return make()

    model = ScriptedModel(tool_call(book, seat=1), tool_call(book, seat=1), "Done.")
    first, _ = (await Agent(model, tools=[book]).run("Go")).calls
    assert (first.outcome, runs) == ("unknown", [1])
    assert "cannot be converted" in first.text
    assert "secret" not in first.text


async def test_a_reading_whose_result_cannot_be_converted_is_an_error():
    look = tool(lambda: object(), name="look", read_only=True)
    assert (await Agent(ScriptedModel(), tools=[look]).call("look", {})).calls[0].outcome == "error"
