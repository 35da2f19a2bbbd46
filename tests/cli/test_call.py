import json
import re

import pytest

TOOLS = """
def book(name: str, nights: int = 1, *, late_checkout: bool = True, note: str | None = None,
         store: str = "", guests: list[str] = [], extra: dict = {}) -> dict:
    return locals()

def total(numbers: list[float]) -> float:
    return sum(numbers)

def long() -> str:
    return "x" * 100_000
"""


@pytest.fixture
def hotel(tmp_path):
    (tmp_path / "hotel").mkdir()
    (tmp_path / "hotel/tools.py").write_text(TOOLS)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["007", "-2"], {"name": "007", "nights": -2}),
        (["--nights=3", "true"], {"name": "true", "nights": 3}),
        (["a", "--no-late-checkout"], {"late_checkout": False}),
        (
            ["a", "--late_checkout", "false", "--note", "null"],
            {"late_checkout": False, "note": "null"},
        ),
        (["--late-checkout", "a"], {"name": "a", "late_checkout": True}),
        (["a", "--guests", "1", "--guests", "b"], {"guests": ["1", "b"]}),
        (["a", "--guests", '["b"]', "--extra", '{"k": 1}'], {"guests": ["b"], "extra": {"k": 1}}),
        (['{"name": "a", "nights": 2}'], {"name": "a", "nights": 2}),
        (['{"other": 1}'], {"name": '{"other": 1}'}),
        (["a", "--", "--store", "x"], {"store": "x"}),
    ],
)
def test_parameters_are_positionals_flags_or_json(treadle, hotel, words, expected):
    code, out, err = treadle("call", "hotel", "book", *words)
    assert (code, err) == (0, "")
    assert {key: json.loads(out)[key] for key in expected} == expected


def test_a_list_takes_the_positionals_that_are_left(treadle, hotel):
    assert treadle("call", "hotel", "total", "1", "-2.5", "4").out == "2.5\n"


def test_a_long_result_is_printed_whole(treadle, hotel):
    assert treadle("call", "hotel", "long").out == "x" * 100_000 + "\n"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["ad"], "Did you mean 'add'?"),
        (["add"], "`a`"),
        (["add", "two"], "should be an integer"),
        (["add", "1", "2", "3"], "no parameter left for '3'"),
        (["add", "--c", "1"], "Unknown parameter 'c'"),
        (["add", "--a"], "needs a value"),
        (["divide", "0"], "return 1 / by"),
    ],
)
def test_a_bad_call_fails_and_says_why(treadle, desk, words, named):
    code, out, err = treadle("call", "desk", *words)
    assert (code, out) == (1, "")
    assert named in err


def test_with_no_tool_it_lists_them(treadle, desk):
    assert "add(a, [b])\n    Add two numbers.\npay(to, cents)  needs" in treadle("call", "desk").out


def test_a_call_waits_for_approval_like_any_other(treadle, desk, server, effects):
    code, _, err = treadle("call", "desk", "pay", "bob", "5")
    assert (code, effects()) == (3, [])
    assert treadle("approvals", "approve", re.search(r"approve (\w+)", err)[1]).out == "paid bob\n"
    assert (effects(), server.requests) == (["bob 5"], [])


def test_a_parameter_is_not_lost_to_an_option_of_the_same_name(treadle, desk):
    source = "def deploy(version: str = 'new', session: str = 'all'): return f'{version} {session}'"
    (desk / "tools.py").write_text(source)
    assert treadle("call", "desk", "deploy", "--version", "v3").out == "v3 all\n"
    assert "-- --session VALUE" in treadle("call", "desk", "deploy", "--session", "s").err
    assert treadle("call", "desk", "deploy", "--", "--session", "s").out == "new s\n"
    assert treadle("--version").out[0].isdigit()
