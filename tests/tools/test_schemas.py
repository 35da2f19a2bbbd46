"""A function's signature, docstring and comments become a small, clean schema."""

from __future__ import annotations

import subprocess
import sys
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import pydantic
import pytest

from treadle.errors import ConfigError, ToolError
from treadle.tools import Context, ToolRegistry, ToolReturn, tool
from treadle.types import Image

if TYPE_CHECKING:
    from sqlite3 import Connection


def described(function):
    spec = tool(function).spec
    fields = spec.parameters["properties"]
    return spec.description, {name: field.get("description") for name, field in fields.items()}


def test_the_schema_holds_only_what_the_model_needs():
    def find(order: str, ctx: Context[Connection], unit: Literal["kg", "lb"] = "kg") -> Connection:
        """Look an order up."""

    spec = tool(find).spec
    assert (spec.name, spec.description) == ("find", "Look an order up.")
    assert spec.parameters == {
        "type": "object",
        "properties": {
            "order": {"type": "string"},
            "unit": {"type": "string", "enum": ["kg", "lb"], "default": "kg"},
        },
        "required": ["order"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n        city: Where it\n            rains.",
        "Args:\n        city (str): Where it rains.",
        "Keyword Args:\n        city: Where it rains.",
        ":param city: Where it rains.",
        ":keyword city: Where it rains.",
        "@param city: Where it rains.",
        "Parameters\n    ----------\n    town, city : str\n        Where it rains.",
        "Parameters\n    ----------\n    city : str\n        Where it rains.",
    ],
)
def test_docstrings_of_each_style_describe_parameters(section):
    def weather(city: str): ...

    weather.__doc__ = f"The forecast.\n\n    For today.\n\n    {section}\n    "
    assert described(weather) == ("The forecast.\n\nFor today.", {"city": "Where it rains."})


def test_prose_under_a_heading_of_its_own_is_kept():
    def pay(cents: int):
        """Pay a bill.

        Rules:
            Never pay twice.

        Args:
            cents: How much.

        Warning:
            It cannot be undone.
        """

    description, fields = described(pay)
    assert "Never pay twice." in description
    assert "It cannot be undone." in description
    assert fields == {"cents": "How much."}


def test_prose_after_numpy_parameters_is_kept():
    def pay(cents: int):
        """Pay a bill.

        Parameters
        ----------
        cents : int
            How much.

        Never pay twice.
        """

    assert described(pay) == ("Pay a bill.\n\nNever pay twice.", {"cents": "How much."})


def test_comments_describe_a_function_and_its_parameters():
    # Convert money
    # between currencies.
    @tool(read_only=True)
    def convert(
        # How much, in cents.
        amount: int,
        pair: tuple[str, str] = ("#a", "b):"),  # From and to.
        rate: float = 1.0,  # type: ignore[misc]
        *,
        exact: bool = False,  # No rounding.
    ) -> int:
        # The body's own comment.
        return amount

    assert described(convert) == (
        "Convert money between currencies.",
        {
            "amount": "How much, in cents.",
            "pair": "From and to.",
            "rate": None,
            "exact": "No rounding.",
        },
    )


def test_a_long_string_in_a_signature_holds_no_comment():
    def greet(
        text: str = """Hello,
        #1 fan""",
        loud: bool = False,  # In capitals.
    ): ...

    assert described(greet)[1] == {"text": None, "loud": "In capitals."}


def test_annotations_and_fields_describe_and_bound_parameters():
    def book(
        city: Annotated[str, "Where to."],
        nights: Annotated[int, msgspec.Meta(gt=0, description="How long.")],
        rooms: Annotated[int, pydantic.Field(le=4, description="How many.")] = 1,
        code: str = pydantic.Field("AB", pattern="^[A-Z]+$", description="A voucher."),
    ): ...

    booking = tool(book)
    assert booking.spec.parameters["properties"] == {
        "city": {"type": "string", "description": "Where to."},
        "nights": {"type": "integer", "exclusiveMinimum": 0, "description": "How long."},
        "rooms": {"type": "integer", "maximum": 4, "description": "How many.", "default": 1},
        "code": {
            "type": "string",
            "pattern": "^[A-Z]+$",
            "description": "A voucher.",
            "default": "AB",
        },
    }
    assert booking.validate({"city": "Oslo", "nights": 2})["code"] == "AB"


def test_a_postponed_annotation_that_names_a_local_class_gets_the_remedy():
    @dataclass
    class Address:
        street: str

    def ship(to: list[Address]): ...

    with pytest.raises(ConfigError, match=r"'to'.*Address.*top of the module"):
        _ = tool(ship).spec


@dataclass
class Parcel:
    """A box.

    Attributes:
        grams: Its weight.
    """

    grams: int
    label: Annotated[str, "On its lid."]


def test_the_fields_of_a_record_are_described():
    def post(parcel: Parcel): ...

    parcel = tool(post).spec.parameters["properties"]["parcel"]
    texts = [part["description"] for part in (parcel, *parcel["properties"].values())]
    assert texts == ["A box.", "Its weight.", "On its lid."]


def test_secrets_stay_out_of_the_schema():
    def search(query: str, tenant: str, api_key: str = "sk-live"): ...

    searching = tool(partial(search, tenant="acme"))
    assert searching.name == "search"
    assert "sk-live" not in str(searching.spec)
    assert "tenant" not in str(searching.spec)
    with pytest.raises(ToolError, match="`tenant` is not a known field"):
        searching.validate({"query": "x", "tenant": "other"})


def test_a_decorated_function_shows_its_own_signature():
    def add(a: int, b=2):
        """Add."""

    assert tool(add).spec.description == "Add."

    @wraps(add)
    def logged(*args, **kwargs): ...

    logged.__doc__ = "Add, and log it."
    assert tool(logged).spec.parameters["properties"] == {
        "a": {"type": "integer"},
        "b": {"type": "integer", "default": 2},
    }
    assert tool(logged).spec.description == "Add, and log it."


def test_the_output_schema_is_given_only_where_it_is_true():
    def count() -> dict[str, int]: ...
    def draw() -> list[Image]: ...
    def cite() -> ToolReturn: ...
    def connect() -> Connection: ...

    assert tool(count).output_schema["additionalProperties"] == {"type": "integer"}
    for unknown in (tool(draw), tool(cite), tool(connect), tool(count, redact_result=["a"])):
        assert unknown.output_schema is None


class Socket:
    def method(self, text: str): ...


@dataclass
class Holder:
    socket: Socket


def takes_an_object(link: Socket): ...
def holds_an_object(holders: list[Holder]): ...
def names_nothing(db: Connection): ...
def spread(first: int, *rest: int): ...
def loose(*, first: int, **options: int): ...


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (takes_an_object, r"takes_an_object, parameter 'link': Socket cannot be written as JSON"),
        (holds_an_object, r"holds_an_object, parameter 'holders': Socket cannot be"),
        (names_nothing, r"names_nothing, parameter 'db'.*Connection.*TYPE_CHECKING"),
        (spread, r"spread, parameter 'rest'.*named parameters"),
        (loose, r"loose, parameter 'options'.*named parameters"),
        (Socket.method, r"Socket.method, parameter 'self'.*instance"),
    ],
)
def test_an_unusable_signature_names_the_function_and_parameter(function, message):
    registry = ToolRegistry([function])
    with pytest.raises(ConfigError, match=message):
        registry.definitions()


@pytest.mark.parametrize(
    ("source", "facts", "message"),
    [
        (lambda: 1, {}, "has no name"),
        ("refund", {}, "'refund' is not a tool"),
        (names_nothing, {"aproval": True}, "Did you mean 'approval'"),
        (names_nothing, {"read_only": "no"}, "read_only must be True or False"),
        (names_nothing, {"timeout": 0}, "timeout must be a positive number"),
        (names_nothing, {"target": "shell"}, "target must be one of"),
    ],
)
def test_what_is_plainly_wrong_is_refused_at_once(source, facts, message):
    with pytest.raises(ConfigError, match=message):
        tool(source, **facts)


def test_a_simple_tool_loads_no_heavy_library():
    program = """
import sys
from treadle.tools import tool
@tool
def add(a: int, b: float | None = None):
    "Add."
add.spec, add.validate({"a": 1, "b": 2})
print({"pydantic", "docstring_parser", "jsonschema_rs"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
