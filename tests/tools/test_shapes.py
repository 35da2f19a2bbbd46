"""JSON becomes typed values: lax where the meaning is plain, with a correction elsewhere."""

import enum
import json
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Protocol,
    TypedDict,
    TypeVar,
)
from uuid import UUID, uuid4

import jsonschema_rs
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import ConfigError, ToolError
from treadle.tools import tool
from treadle.tools.shapes import Shape

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Line:
    sku: str
    count: int = 1
    tags: list[str] = field(default_factory=list)

    def __post_init__(self):
        if self.count == 13:
            raise ValueError("we sell no thirteen")


@dataclass
class Tree:
    name: str
    children: list["Tree"] = field(default_factory=list)


@dataclass
class Page(Generic[T]):
    items: list[T]


@dataclass
class Scaled:
    size: int
    factor: InitVar[int] = 1
    label: str = field(init=False, default="")

    def __post_init__(self, factor):
        self.size *= factor


class Filter(TypedDict):
    since: "date"
    limit: "NotRequired[int]"


class Point(NamedTuple):
    x: float
    y: float = 0


class Card(msgspec.Struct, tag="card", rename="camel"):
    last_four: str
    notes: list[str] = []


class Cash(msgspec.Struct, tag="cash"):
    till: int


class Address(pydantic.BaseModel):
    title: str
    zip_code: str = pydantic.Field(alias="zip")

    @pydantic.field_validator("zip_code")
    @classmethod
    def has_digits(cls, value):
        assert value.isdigit(), "use digits"
        return value


class Person(pydantic.BaseModel, strict=True):
    born: date
    home: Address | None = None
    friends: list["Person"] = []


Price = Annotated[Decimal, msgspec.Meta(le=100)]
ONE = "00000000-0000-0000-0000-000000000001"
EXACT = [
    (float, 3, 3.0),
    (int, 3.0, 3),
    (int | float, 2.0, 2.0),
    (int | str, "3", "3"),
    (str | None, "null", "null"),
    (date | str, "soon", "soon"),
    (date | str, "2030-01-31", date(2030, 1, 31)),
    (datetime, "2030-01-31T10:00:00Z", datetime(2030, 1, 31, 10, tzinfo=UTC)),
    (time, "14:30:00", time(14, 30)),
    (timedelta, "PT90M", timedelta(minutes=90)),
    (Price, 19.99, Decimal("19.99")),
    (Price, "0.12345678901234567890123", Decimal("0.12345678901234567890123")),
    (UUID, ONE, UUID(ONE)),
    (Path, "a/b", Path("a/b")),
    (bytes, "aGk=", b"hi"),
    (Annotated[bytes, msgspec.Meta(max_length=2)], "aGk=", b"hi"),
    (Annotated[Decimal, pydantic.Field(ge=0.1, multiple_of=0.01)], "0.1", Decimal("0.1")),
    (NewType("Id", int), 4, 4),
    (Literal[1, True], True, True),
    (Colour, "red", Colour.RED),
    (set[Colour], ["red", "red"], {Colour.RED}),
    (tuple[str, date], ["a", "2030-01-31"], ("a", date(2030, 1, 31))),
    (tuple[int, ...], [1, 2], (1, 2)),
    (dict[int, Colour], {"7": "blue"}, {7: Colour.BLUE}),
    (dict[Colour, Any], {"red": [None]}, {Colour.RED: [None]}),
    (Line, {"sku": "a"}, Line("a")),
    (Line | Tree, {"name": "a"}, Tree("a")),
    (Tree, {"name": "a", "children": [{"name": "b"}]}, Tree("a", [Tree("b")])),
    (Page[Page[Colour]], {"items": [{"items": ["red"]}]}, Page([Page([Colour.RED])])),
    (Scaled, {"size": 2, "factor": 3}, Scaled(6)),
    (Filter, {"since": "2030-01-31"}, {"since": date(2030, 1, 31)}),
    (Point, {"x": 1}, Point(1.0)),
    (Card | Cash, {"type": "card", "lastFour": "1234"}, Card("1234")),
    (list[Address], [{"title": "Dr", "zip": "1"}], [Address(title="Dr", zip="1")]),
    (
        Person,
        {"born": "2000-01-01", "friends": [{"born": "2001-01-01"}]},
        Person(born=date(2000, 1, 1), friends=[Person(born=date(2001, 1, 1))]),
    ),
]
LAX = [
    (int, " 3 ", 3),
    (float, "2.5", 2.5),
    (bool, "False", False),
    (str, 1042, "1042"),
    (str, "a\ud800", "a\ufffd"),
    (int | None, "3", 3),
    (int | None, "null", None),
    (Colour | None, "Red", Colour.RED),
    (Literal[1, 2], "2", 2),
    (list[int], '["1", 2]', [1, 2]),
    (Line, {"sku": "a", "count": None, "tags": None}, Line("a")),
    (list[Line] | None, [json.dumps({"sku": 1, "tags": '["x"]'})], [Line("1", tags=["x"])]),
    (Card | Cash, {"type": "cash", "till": "4"}, Cash(4)),
    (Tree, {"name": "a", "children": [{"name": 1, "children": None}]}, Tree("a", [Tree("1")])),
    (Address, '{"title": "Dr", "zip": 12}', Address(title="Dr", zip="12")),
]


@pytest.mark.parametrize(("annotation", "value", "expected"), EXACT + LAX)
def test_json_becomes_the_declared_type(annotation, value, expected):
    before = repr(value)
    converted = Shape(annotation).convert(value)
    assert (converted, type(converted)) == (expected, type(expected))
    assert repr(value) == before


@pytest.mark.parametrize(("annotation", "value", "_"), EXACT)
def test_the_schema_is_valid_and_takes_the_value(annotation, value, _):
    assert jsonschema_rs.is_valid(Shape(annotation).schema, value)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (int, 2.5, "The value should be an integer, not a number."),
        (int, True, "The value should be an integer, not a boolean."),
        (int, "1,000", "The value should be an integer, not a string."),
        (
            int,
            "9007199254740993.0",
            "The value is not valid: Expected `int`, got `float`.",
        ),
        (timedelta, 5, "The value is not valid: Invalid ISO8601 duration."),
        (
            dict[Colour, int],
            dict.fromkeys(map(str, range(20_000)), 1),
            'The value has a key that does not fit {"enum": ["red", "blue"], "type": "string"}.',
        ),
        (Decimal, "NaN", r'The value is not valid: it does not match "^[-+.\deE]+$".'),
        (
            Scaled,
            {"size": 1, "label": "x"},
            "`label` is not a known field. The fields are: size, factor.",
        ),
        (
            Annotated[int, pydantic.Field(gt=0)],
            True,
            "The value should be an integer, not a boolean.",
        ),
        (
            Annotated[set[int], msgspec.Meta(min_length=2)],
            [1, 1],
            "The value is not valid: Expected `array` of length >= 2.",
        ),
        (
            Annotated[datetime, msgspec.Meta(tz=True)],
            "2030-01-31T10:00:00",
            "The value is not valid: Expected `datetime` with a timezone component.",
        ),
        (bool, 1, "The value should be a boolean, not an integer."),
        (str, 10.5, "The value should be a string, not a number."),
        (float, float("nan"), "The value should be a number, not a string."),
        (list[str], "a, b", "The value should be an array, not a string."),
        (list[int], "[1, 2", "The value should be an array, not a string."),
        (Colour | None, "green", 'The value should be "red", "blue" or null.'),
        (date, "2030-02-30", "The value is not valid: Invalid RFC3339 encoded date."),
        (Price, 101, "The value is not valid: it is greater than the maximum of 100.0."),
        (Price, "101", "The value is not valid: Input should be less than or equal to 100."),
        (Price, "NaN", "The value is not valid: Input should be a finite number."),
        (tuple[int, int], [1], "The value is not valid: it has less than 2 items."),
        (dict[str, int], {"a": None}, "`a` should be an integer, not null."),
        (Line, {"sku": None}, "`sku` is missing: give a string."),
        (Line, {"sku": "a", "n": 1}, "`n` is not a known field. The fields are: sku, count, tags."),
        (list[Line], [{"sku": "a", "count": 13}], "`[0]` is not valid: we sell no thirteen."),
        (Line | None, {"sku": "a", "tags": [[]]}, "`tags[0]` should be a string, not an array."),
        (Card | Cash, {"type": "cash"}, "`till` is missing: give an integer."),
        (Card | Cash, {"type": "gold", "till": 1}, '`type` should be "card" or "cash".'),
        (
            Address,
            {"title": "", "zip": "1", "city": ""},
            "`city` is not a known field. The fields are: title, zip.",
        ),
    ],
)
def test_a_correction_names_the_field_and_what_it_should_be(annotation, value, message):
    with pytest.raises(ToolError) as raised:
        Shape(annotation).convert(value)
    assert str(raised.value) == message


def test_equal_types_keep_each_its_own_order():
    for options in (("b", "a"), ("a", "b")):
        assert Shape(Literal[options]).schema["enum"] == list(options)
    assert Shape(date | str).convert("2030-01-31") == date(2030, 1, 31)
    assert Shape(str | date).convert("2030-01-31") == "2030-01-31"


def test_a_pydantic_validator_is_heard():
    with pytest.raises(ToolError, match=r"`\[0\].home.zip` is not valid: .*use digits"):
        Shape(list[Person]).convert([{"born": "2000-01-01", "home": {"title": "", "zip": "x"}}])


def test_corrections_are_bounded_and_repeat_no_value():
    with pytest.raises(ToolError, match="990 more problems") as raised:
        Shape(list[int]).convert(["hunter2"] * 1000)
    assert "hunter2" not in str(raised.value)


def test_nesting_has_a_limit():
    tree = {"name": "leaf"}
    for _ in range(5000):
        tree = {"name": "branch", "children": [tree]}
    with pytest.raises(ToolError, match="nested more than 64"):
        Shape(Tree).convert(tree)


@dataclass
class All:
    terms: "list[All | Some | int]"
    op: Literal["all"]


@dataclass
class Some:
    terms: "list[All | Some | int]"
    op: Literal["some"]


def nested(term, depth):
    for _ in range(depth):
        term = {"terms": [term], "op": "some"}
    return term


def test_a_slip_in_a_recursive_union_is_found():
    shape = Shape(Some)
    assert shape.convert(nested("1", 8)) == shape.convert(nested(1, 8))
    with pytest.raises(ToolError, match=r"terms\[0\]` should be an object or an integer"):
        shape.convert(nested("x", 8))


@pytest.mark.parametrize("term", [1, "x"])
def test_a_union_that_would_take_exponential_time_is_refused(term):
    with pytest.raises(ToolError, match="nested too deeply"):
        Shape(Some).convert(nested(term, 30))


def test_millions_of_items_are_refused():
    with pytest.raises(ToolError, match="more than 1,000,000 items"):
        Shape(list[int]).convert([0] * 2_000_000)


@dataclass
class Keep:
    why: str


class Drop(msgspec.Struct):
    why: str
    forever: bool = False


def test_members_of_a_union_that_look_alike_are_named():
    shape = Shape(Keep | Drop | None)
    assert shape.convert({"type": "Drop", "why": "old"}) == Drop("old")
    assert shape.convert({"type": "Keep", "why": 1}) == Keep("1")
    with pytest.raises(ToolError, match="`type` is missing"):
        shape.convert({"why": "old"})


def test_twins_that_cannot_be_named_are_refused():
    @dataclass
    class Hold:
        why: str

    with pytest.raises(ConfigError, match=r"same fields \(why\)"):
        Shape(list[Keep | Hold])


class Trip(pydantic.BaseModel):
    city: str = pydantic.Field(
        validation_alias=pydantic.AliasChoices("city", "town"), pattern=r"^\w+$"
    )
    stops: Annotated[list[str], pydantic.BeforeValidator(lambda it: it.split("/"))] = []


def test_pydantic_has_the_last_word_on_its_own_types():
    trip = Shape(Trip).convert({"town": "Tromsø", "stops": "a/b"})
    assert (trip.city, trip.stops) == ("Tromsø", ["a", "b"])
    with pytest.raises(ToolError, match=r"^`stop` is not a known field[^\n]*$"):
        Shape(Trip).convert({"town": "Oslo", "stop": "a"})


@pytest.mark.parametrize("amount", ["NaN", "-inf", True])
def test_what_is_no_number_never_becomes_one(amount):
    with pytest.raises(ToolError, match="`amount` should be a number"):
        Shape(pydantic.create_model("Payment", amount=float)).convert({"amount": amount})


def test_a_time_says_its_format_and_hides_a_default_that_was_made_at_import():
    class Slot(msgspec.Struct, rename="camel"):
        opens_at: list[time]
        made_at: datetime = datetime.now()

    assert Shape(datetime).schema == {"type": "string", "format": "date-time"}
    assert Shape(Slot).schema["properties"] == {
        "opensAt": {"type": "array", "items": {"type": "string", "format": "time"}},
        "madeAt": {"type": "string", "format": "date-time"},
    }


def test_a_parameter_may_have_aliases():
    Since = Annotated[date, pydantic.Field(validation_alias=pydantic.AliasChoices("in", "on"))]

    @tool(approval=lambda in_: in_.year > 2000)
    def stay(in_: Since): ...

    assert stay.spec.parameters["required"] == ["in"]
    assert stay.validate({"on": "2031-02-03"}) == {"in_": date(2031, 2, 3)}


def test_a_rule_that_a_library_would_ignore_is_refused():
    @dataclass
    class Mixed:
        home: Address
        floor: Annotated[int, msgspec.Meta(ge=0)]

    with pytest.raises(ConfigError, match=r"ignores msgspec\.Meta"):
        Shape(Mixed)


def test_only_cyclic_types_are_left_as_references():
    schema = Shape(Person).schema
    assert schema["type"] == "object"
    assert list(schema["$defs"]) == ["Person"]
    assert schema["properties"]["home"]["anyOf"][0] == {
        "type": "object",
        "properties": {"title": {"type": "string"}, "zip": {"type": "string"}},
        "required": ["title", "zip"],
        "additionalProperties": False,
    }


SHAPES = [Shape(annotation) for annotation, *_ in EXACT + LAX]
WORDS = st.sampled_from(["sku", "name", "children", "type", "cash", "items", "born", "7", "[1]"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(JSON)
def test_any_json_is_converted_or_corrected(value):
    for shape in SHAPES:
        try:
            shape.convert(value)
        except ToolError as error:
            assert str(error).startswith(("`", "The value"))


def plain(function, arguments):
    made = tool(function)
    return json.dumps(made.plain(made.validate(arguments)))


def test_equal_calls_have_one_plain_form():
    def pay(amount: Decimal, to: set[str], extra: dict, line: Line, rate: float = 1): ...

    one = {"amount": 10.50, "to": ["a", "b"], "extra": {"x": 1.0, "y": 2}, "line": {"sku": "s"}}
    other = {"line": {"count": "1", "sku": "s"}, "extra": {"y": 2, "x": 1}, "to": ["a", "b"]}
    assert plain(pay, one) == plain(pay, other | {"amount": 10.5, "rate": 1.0})
    assert plain(pay, one) != plain(pay, one | {"amount": "105"})


def test_a_made_up_default_does_not_make_a_repeated_call_look_new():
    @dataclass
    class Refund:
        cents: int
        id: UUID = field(default_factory=uuid4)

    class Charge(pydantic.BaseModel):
        cents: int
        at: datetime = pydantic.Field(default_factory=datetime.now)

    def refund(order: Refund): ...
    def charge(order: Charge): ...

    for function in (refund, charge):
        assert plain(function, {"order": {"cents": "5"}}) == '{"order": {"cents": 5}}'


def test_a_validator_cannot_disguise_a_repeat():
    @dataclass
    class Mail:
        to: str

        def __post_init__(self):
            self.to = self.to.lower() or uuid4().hex

    def send(mail: Mail): ...

    assert plain(send, {"mail": {"to": ""}}) == '{"mail": {"to": ""}}'


def test_an_approver_sees_every_field_under_the_name_that_the_model_gave_it():
    class Renamed(pydantic.BaseModel):
        account: str = pydantic.Field(validation_alias="iban")

    class Excluded(pydantic.BaseModel):
        iban: str = pydantic.Field("", exclude=True)

    for kind in (Renamed, Excluded):

        def pay(to: kind): ...

        assert plain(pay, {"to": {"iban": "NO93"}}) == '{"to": {"iban": "NO93"}}'


def test_a_secret_default_reaches_neither_the_model_nor_the_log():
    class Login(pydantic.BaseModel):
        password: str = "hunter2"

    def direct(api_key: str = "hunter2", dsn: str = "postgres://app:hunter2@db"): ...
    def nested(login: Login): ...

    assert plain(direct, {}) == "{}"
    assert plain(nested, {"login": {}}) == '{"login": {}}'
    assert "hunter2" not in repr([tool(direct).spec, tool(nested).spec])
    assert tool(direct).validate({})["api_key"] == "hunter2"


def test_a_day_that_was_sent_counts_whatever_day_the_process_started():
    for started in (date(2030, 1, 1), date(2030, 1, 2)):

        def pay(day: date = started): ...

        assert plain(pay, {"day": "2030-01-01"}) == '{"day": "2030-01-01"}'
        assert plain(pay, {}) == "{}"


def test_an_unusable_pattern_is_refused_before_any_call():
    with pytest.raises(ConfigError, match="regex"):
        Shape(Annotated[str, pydantic.Field(pattern="(")])


def test_a_protocol_is_refused_by_name():
    class Closable(Protocol):
        def close(self) -> None: ...

    def use(thing: Closable) -> None: ...

    with pytest.raises(ConfigError, match="thing"):
        _ = tool(use).spec
