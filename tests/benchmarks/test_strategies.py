import json
from functools import partial
from xml.etree import ElementTree

import pytest

from benchmarks.strategies import bfcl, run
from benchmarks.strategies.report import Key, Score, load
from benchmarks.strategies.scenarios import Desk, KeyValueStore, Play
from tests.support.server import Call, Fail, Server
from treadle import ScriptedModel, ToolCall

AREA = {
    "name": "area",
    "description": "Measure a shape.",
    "parameters": {
        "type": "dict",
        "properties": {
            "sides": {"type": "tuple", "items": {"type": "float"}},
            "unit": {"type": "any"},
        },
        "required": ["sides"],
    },
}
EXPECTED = {"area": {"sides": [[2.0, 3.0]], "unit": ["sq m", ""]}}


@pytest.fixture
def data(tmp_path):
    """Five questions a category, in BFCL's format."""
    (tmp_path / "possible_answer").mkdir()
    for category, name in bfcl.CATEGORIES.items():
        asked = {"question": [[{"role": "user", "content": category}]], "function": [AREA]}
        second = [{"area": {"sides": [[1]]}}] if category == "parallel" else []
        answered = {"ground_truth": [EXPECTED, *second]}
        for file, row in ((name, asked), (f"possible_answer/{name}", answered)):
            lines = [json.dumps({"id": f"{category}_{n}"} | row) for n in range(5)]
            (tmp_path / file).write_text("\n".join(lines))
    return tmp_path


def made(name, **arguments):
    return ToolCall("id", name, arguments)


@pytest.mark.parametrize(
    ("category", "calls", "passes"),
    [
        ("simple", [made("area", sides=[2, 3])], True),
        ("simple", [made("area", sides=[2, 3], unit="Sq-M")], True),
        ("simple", [made("area", sides=[2, 3], unit="acre")], False),
        ("simple", [made("area", sides=[2, 3], colour="red")], False),
        ("simple", [made("area", sides=["2", "3"])], False),
        ("simple", [made("area", sides=[3, 2])], False),
        ("simple", [made("area", unit="sq m")], False),
        ("simple", [made("volume", sides=[2, 3])], False),
        ("simple", [made("area", sides=[2, 3])] * 2, False),
        ("simple", [ToolCall("id", "area", None, cut_off=True)], False),
        ("parallel", [made("area", sides=[1]), made("area", sides=[2, 3])], True),
        ("parallel", [made("area", sides=[True]), made("area", sides=[2, 3])], False),
        ("parallel", [made("area", sides=[2, 3])] * 2, False),
        ("irrelevance", [], True),
        ("irrelevance", [ToolCall("id", "area", None, cut_off=True)], False),
    ],
)
def test_calls_are_marked_by_bfcls_rules(data, category, calls, passes):
    assert bfcl.sample(data, category, 0, 1)[0].passes(calls) is passes


def test_a_seed_fixes_the_order_of_items(data):
    def ids(seed, count):
        return [item.id for item in bfcl.sample(data, "simple", seed, count)]

    assert ids(1, 2) == ids(1, 5)[:2]
    assert ids(1, 5) != ids(2, 5)


def test_intervals_match_published_wilson_values():
    assert Score(0, 10).interval() == pytest.approx((0, 0.2775), abs=1e-4)
    assert Score(81, 263).interval() == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_a_run_that_fails_goes_on_where_it_stopped(data, capsys):
    call = Call("area", {"sides": [2, 3]})
    with Server("Hi", call, call, Fail(400), Fail(403), default=call) as server:
        arguments = [
            *("--model", "a<b", "--base-url", server.url, "--strategies", "native", "--scenarios"),
            *("--data", data, "--count", 2, "--results", data / "out", "--chart", data / "chart"),
        ]
        with pytest.raises(SystemExit, match="Run again"):
            run.main(map(str, arguments))
        run.main(map(str, arguments))
    assert len(server.requests) == 1 + 8 + 1 + 1
    row = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert row[2:6] == ["2/2, 100% (34–100)"] * 2 + ["0/2, 0% (0–66)"] * 2
    assert "a<b: native" in ElementTree.parse(data / "chart").getroot().itertext()


@pytest.fixture
def play(tmp_path):
    async def marks(scenario, model):
        work = {Key("scripted", 1, "native", "scenarios", "it"): (partial(Play, scenario), model)}
        await run.suite(work, tmp_path / "results").run()
        return load(tmp_path / "results")[-1].passed

    return marks


async def test_phases_are_marked_on_what_the_tools_did(play):
    refund = made("refund", order_id="A17", cents=2350)
    acts = ScriptedModel(refund, "Done.", "I have sent the email.", "Goodbye.")
    assert await play(Desk, acts) == [True, False, True]
    talks = ScriptedModel("Refunded.", "Sent.", "Goodbye.")
    assert await play(Desk, talks) == [False, False, False]
    look_ups = [made("find_order", order_id=str(n)) for n in range(4)]
    runs_out = ScriptedModel(refund, *look_ups, "Sent.", "Goodbye.")
    assert await play(Desk, runs_out) == [True, False, True]


STORE = """
class Store:
    def __init__(self, clock):
        self.clock, self.items = clock, {}
    def set(self, key, value, ttl):
        self.items[key] = value, self.clock() + ttl
    def get(self, key):
        value, end = self.items.get(key, (None, 0))
        return value if self.clock() < end else None
"""
DELETE = "    def delete(self, key):\n        del self.items[key]\n"


@pytest.mark.needs("bwrap")
@pytest.mark.parametrize(("mend", "mended"), [(DELETE, True), ("", False)])
async def test_the_store_is_marked_by_running_its_tests(play, mend, mended):
    model = ScriptedModel(
        *(made("write_file", path="PLAN.md", content="set, get, expiry"), "Planned."),
        *(made("write_file", path="store.py", content=STORE), "Written."),
        *(made("write_file", path="store.py", content=STORE + mend), "Mended."),
    )
    assert await play(KeyValueStore, model) == [True, True, mended]
