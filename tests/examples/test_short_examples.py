"""Each short example runs, and outlasts a crash at every append."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from treadle import Forbidden
from treadle.testing import crash_test, fake_models, tool_call

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setenv("TREADLE_MODEL", "claude-sonnet-5-6")
    return lambda name: SimpleNamespace(**runpy.run_path(EXAMPLES / f"{name}.py"))


async def test_triage(load, capsys):
    example = load("triage")
    script = {
        "triage": [tool_call("transfer_to_billing"), tool_call("transfer_to_faults")],
        "billing": [
            tool_call("credit_invoice", invoice="A-17", cents=500),
            "Credited.",
            tool_call("transfer_to_triage"),
        ],
        "faults": [tool_call("line_status", postcode="N1"), "Back at six."],
    }
    with fake_models(script):
        await example.main()
    assert capsys.readouterr().out == "billing: Credited.\nfaults: Back at six.\n"
    credits = example.credits
    await crash_test(
        example.agent,
        script,
        then=["And?"],
        effects=lambda: [*credits.values()],
        reset=credits.clear,
    )


async def test_guarded_support(load, capsys):
    example = load("guarded_support")
    support = [tool_call("send_replacement", order="88"), "I guarantee it.", "It is on its way."]
    with fake_models({"on_topic": [True, False], "support": support}) as fakes:
        await example.main()
    assert capsys.readouterr().out == "It is on its way.\nI can only help with orders.\n"
    assert "4242" not in repr([request.messages for request in fakes.requests])
    script, sent = {"on_topic": [True], "support": support}, example.replaced
    await crash_test(example.agent, script, effects=lambda: sent, reset=sent.clear)


async def test_research(load, capsys):
    example = load("research")
    finding = example.Finding("More ride the tram.", 11)
    script = {
        "editor": [
            tool_call("analyst", task=example.Question("tram", [2024, 2025])),
            example.Report("Trams gain", [finding]),
        ],
        "analyst": [tool_call("riders", service="tram"), finding],
    }
    with fake_models(script) as fakes:
        await example.main()
    assert capsys.readouterr().out == "Trams gain\n+11% More ride the tram.\n"
    assert fakes.prompts[1] == '{"service":"tram","years":[2024,2025]}'
    await crash_test(example.agent, script)


async def test_retrieval(load, capsys):
    example = load("retrieval")
    true = example.Answer("Five days.", "leave", "Up to 5 unused days carry over until March.")
    search = tool_call("search_handbook", words='carrying "unused leave')
    script = [search, example.Answer("Yes.", "leave", "All days carry over."), true]
    with fake_models(script) as fakes:
        await example.main()
    assert (capsys.readouterr().out, "27 days" in fakes.calls[0].result) == (f"{true}\n", True)
    await crash_test(example.agent, script)


async def test_namesakes_at_two_companies_share_no_session(load):
    example = load("back_office")
    with fake_models(["Hello."]):
        await example.agent.run("Hi", session="s", principal=example.member("acme", "bo"))
        namesake = example.agent.bind(example.member("globex", "bo"))
        assert await namesake.sessions() == []
        with pytest.raises(Forbidden):
            await namesake.run("Hi", session="s")


async def test_back_office(load, capsys):
    example = load("back_office")
    script = [tool_call("bills"), tool_call("pay", bill="B-1", cents=12_000), "Paid."]
    with fake_models([*script[:2], "Not yet.", "Half is paid."]):
        await example.main()
    assert capsys.readouterr().out == "Not yet.\nHalf is paid.\nErased: ['ada-1']\n"
    paid = example.BOOKS["acme"].paid
    assert (paid, example.BOOKS["globex"].paid) == ([("B-1", 6000)], [])
    await crash_test(
        example.agent, script, principal=example.ADA, effects=lambda: paid, reset=paid.clear
    )
