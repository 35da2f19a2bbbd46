"""`treadle models check`."""

import json

import pytest

from tests.support.bedrock import Bedrock, call
from tests.support.server import Call, Fail, Server, Think, Verbatim
from treadle import Pricing, register_preset

OSLO, WARM = Call("temperature", {"city": "Oslo"}), "It is 17 degrees."
USAGE = {"input_tokens": 9, "cache_read_input_tokens": 5000}
CACHED = Verbatim(json.dumps({"content": [{"type": "text", "text": "One."}], "usage": USAGE}))


def outcomes(ran):
    return dict(line.split("\t")[:2] for line in ran.out.splitlines())


def test_a_model_that_can_do_everything(treadle):
    both = [Call("temperature", {"city": city}) for city in ("Lima", "Cairo")]
    script = ["Paris.", "One two three four five", OSLO, WARM, both, WARM, '{"city": "Tokyo"}']
    script += ["Red.", [Think("A tool knows."), OSLO], WARM, "Seven.", CACHED]
    with Server(*script) as server:
        options = {"protocol": "anthropic", "base_url": server.url, "pricing": Pricing(100, 100)}
        undo = register_preset("mine", model="m", **options)
        try:
            ran = treadle("models", "check", "mine")
        finally:
            undo()
    assert (ran.code, [*outcomes(ran).values()]) == (0, ["works"] * 8 + [""])
    _, _, tokens, cost, _ = ran.out.splitlines()[-1].split("\t")
    assert cost == f"${int(tokens) / 10_000:.4f}"
    assert (server.requests[7].media, server.requests[9].signatures > 0) == (1, True)


def test_a_model_that_can_do_little_has_not_failed(treadle):
    with Server(default="Paris, \x1b[2J bored.", images=False, window=2000) as server:
        ran = treadle("models", "check", "m", "--base-url", server.url)
    assert (ran.code, [*outcomes(ran).values()]) == (0, ["works"] * 2 + ["no"] * 6 + [""])
    assert "\x1b" not in ran.out


def test_a_refused_request_fails_the_check(treadle):
    with Server("Paris", "One two three", Fail(400, "No tools here."), default="No") as server:
        ran = treadle("models", "check", "m", "--base-url", server.url)
    assert (ran.code, outcomes(ran)["tools"], len(outcomes(ran))) == (1, "failed", 9)
    assert "No tools here." in ran.out


def test_a_wrong_key_ends_the_check_early(treadle):
    with Server(key="right") as server:
        ran = treadle("models", "check", "m", "--base-url", server.url)
    assert (ran.code, outcomes(ran)) == (1, {"text": "failed", "stream": "failed", "total": ""})


@pytest.mark.parametrize("name", ["openai:gpt-6.2-sol", "vertex:gemini-3.5-flash"])
def test_other_protocols_take_every_request_of_the_check(treadle, name):
    with Server(default=["Paris, 17", OSLO]) as server:
        undo = register_preset("mine", model=name, base_url=server.url, api_key="made-up")
        try:
            ran = treadle("models", "check", "mine")
        finally:
            undo()
    assert (ran.code, outcomes(ran)["tools"], server.refused) == (0, "works", [])


def test_bedrock_takes_every_request_of_the_check(treadle, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up")
    with Bedrock(default=[{"text": "Paris, 17"}, call("t", "temperature", city="Oslo")]) as server:
        name = "bedrock:us.anthropic.claude-sonnet-4-6"
        ran = treadle("models", "check", name, "--base-url", server.url)
    assert (ran.code, outcomes(ran)["tools"]) == (0, "works")
    assert "unknown" not in ran.out
