"""A JSON Schema and a callback as a tool."""

import socket

import pytest

from treadle.errors import ConfigError, ToolError
from treadle.tools import Context, ProxyTool, ToolRegistry
from treadle.tools.base import Parked

SEARCH = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "minLength": 1},
        "limit": {"type": "integer", "default": 10},
        "cursor": {"type": "string", "default": None},
        "where": {"$ref": "#/definitions/filter"},
    },
    "required": ["query"],
    "additionalProperties": False,
    "definitions": {
        "filter": {
            "type": "object",
            "properties": {
                "open": {"type": "boolean", "default": True},
                "not": {"$ref": "#/definitions/filter"},
            },
        }
    },
}


def proxy(schema, callback=None):
    return ProxyTool("search", "Search.", schema, callback)


async def with_context(arguments, context):
    return arguments["limit"], context.deps


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (lambda arguments: arguments["limit"], 10),
        (lambda arguments, name="kept": name, "kept"),
        (with_context, (10, "db")),
    ],
)
async def test_the_callback_gets_the_arguments_and_may_take_the_context(callback, expected):
    registry = ToolRegistry([proxy(SEARCH, callback)])
    assert await registry.execute("search", {"query": "a"}, Context(deps="db")) == expected


async def test_with_no_callback_the_call_is_parked():
    with pytest.raises(Parked):
        await ToolRegistry([proxy({})]).execute("search", {})


def test_slips_are_mended_and_defaults_filled_in():
    sent = {"query": 7, "limit": None, "where": '{"not": {"open": "false"}}'}
    assert proxy(SEARCH).validate(sent) == {
        "query": "7",
        "limit": 10,
        "where": {"open": True, "not": {"open": False}},
    }


def test_every_problem_is_named_at_once():
    with pytest.raises(ToolError) as raised:
        proxy(SEARCH).validate({"query": "", "limt": 1, "where": {"not": {"open": 3}}})
    assert set(str(raised.value).splitlines()) == {
        "`query` is not valid: it is shorter than 1 character.",
        "`where.not.open` should be a boolean, not an integer.",
        "`limt` is not a known field. The fields are: query, limit, cursor, where.",
    }


def test_a_root_union_keeps_its_meaning():
    either = proxy({"anyOf": [{"required": ["id"]}, {"required": ["email"]}]})
    assert either.validate({"email": "a@b.c"}) == {"email": "a@b.c"}
    with pytest.raises(ToolError, match="`id` is missing"):
        either.validate({})


def test_a_default_that_its_own_schema_refuses_is_left_out():
    assert proxy({"properties": {"n": {"type": "integer", "default": "all"}}}).validate({}) == {}


def test_an_older_draft_need_not_say_so():
    old = proxy({"properties": {"n": {"type": "number", "minimum": 0, "exclusiveMinimum": True}}})
    with pytest.raises(ToolError, match="less than or equal to the minimum of 0"):
        old.validate({"n": 0})


def test_one_old_keyword_does_not_switch_off_the_new_ones():
    pair = {"$id": "#/properties/pair", "items": [{"type": "integer"}], "additionalItems": False}
    old = {"minimum": 0, "exclusiveMinimum": True}
    mixed = proxy({"properties": {"n": old, "pair": pair, "mode": {"const": "test"}}})
    assert mixed.validate({"pair": ["1"]}) == {"pair": [1]}
    for wrong in ({"mode": "live"}, {"pair": [1, 2]}):
        with pytest.raises(ToolError):
            mixed.validate(wrong)


def test_defaults_are_found_through_escaped_and_circular_references():
    link = {"$ref": "#/$defs/a~1b"}
    looped = {"allOf": [link, link], "properties": {"n": {"default": 1}}}
    assert proxy({"properties": {"x": link}, "$defs": {"a/b": looped}}).validate({"x": {}}) == {
        "x": {"n": 1}
    }


async def test_a_callback_that_is_a_generator_is_run():
    async def pages(arguments):
        yield arguments["query"]

    assert await ToolRegistry([proxy(SEARCH, pages)]).execute("search", {"query": "a"}) == ["a"]


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        remote = proxy({"$schema": url, "properties": {"a": {"$ref": url}}, "required": ["a"]})
        assert remote.validate({"a": [1]}) == {"a": [1]}
        with pytest.raises(ToolError, match="`a` is missing"):
            remote.validate({})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array"}, '"type": "object"'),
        ("{}", "as a dict"),
        ({"properties": {"a": {"type": "float"}}}, "at properties/a/type"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "gone"),
        ({"propertyNames": {"$ref": "#/$defs/gone"}}, "gone"),
    ],
)
def test_an_invalid_schema_names_its_tool(schema, message):
    with pytest.raises(ConfigError, match=f"Tool 'search'.*{message}"):
        _ = proxy(schema).spec
