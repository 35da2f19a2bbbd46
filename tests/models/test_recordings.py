"""Real responses of real providers, replayed over HTTP.

They are not in this repository. `TREADLE_RECORDINGS` names their folder, and without it the
test is skipped. No clone can install them, so that skip is allowed under `TREADLE_NO_SKIPS`.
"""

import json
import os
import random
import re
from pathlib import Path

import pytest

from tests.support.server import Server, Verbatim
from treadle.errors import ContextOverflow, ModelError
from treadle.models import Model, Request
from treadle.types import Message, ReasoningDelta, Text, TextDelta, ToolResult

FOLDER = os.environ.get("TREADLE_RECORDINGS")
QUESTION = Message("user", "A question.")
OPAQUE = {"signature", "thoughtSignature", "thought_signature", "encrypted_content", "data"}
OPAQUE |= {"encrypted_index", "reasoning_content", "reasoning", "phase", "container"}


def pytest_generate_tests(metafunc):
    if not FOLDER:
        absent = pytest.mark.skip("The providers' recordings are absent: set TREADLE_RECORDINGS.")
        metafunc.parametrize("path", [pytest.param(None, marks=absent, id="absent")])
        return
    paths = sorted(Path(FOLDER).glob("*/*.json"))
    assert paths, f"TREADLE_RECORDINGS is {FOLDER}, which has no PROTOCOL/NAME.json."
    metafunc.parametrize("path", paths, ids=lambda path: path.stem)


def chunkings(body):
    """Whole, by line, and in uneven pieces that cut lines and characters."""
    yield [body]
    lines = body.splitlines(keepends=True)
    step = len(lines) // 150 + 1
    yield [b"".join(lines[at : at + step]) for at in range(0, len(lines), step)]
    inside_characters = [at for at, byte in enumerate(body) if byte >> 6 == 2][:30]
    anywhere = random.Random(len(body)).choices(range(len(body)), k=150)
    cuts = sorted({0, 1, 2, 3, *inside_characters, *anywhere})
    yield [body[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]


def model_for(case, server):
    return Model(
        case["model"] or "model",
        protocol=case["protocol"],
        base_url=server.url,
        stream=case["stream"],
        max_retries=0,
    )


def assert_expected(reply, expect, events):
    text, reasoning = expect["text"], expect["reasoning"]
    if inline := re.match(r"\s*<think>(.*?)(?:</think>\s*|\Z)(.*)", text, re.DOTALL):
        reasoning, text = reasoning + inline[1], inline[2]
    assert (reply.text, reply.reasoning) == (text, reasoning)
    assert "".join(event.text for event in events if type(event) is TextDelta) == text
    assert "".join(event.text for event in events if type(event) is ReasoningDelta) == reasoning
    for call, expected in zip(reply.tool_calls, expect["tool_calls"], strict=True):
        assert call.id
        assert call.id == (expected["id"] or call.id)
        assert (call.name, call.arguments) == (expected["name"], expected["arguments"])
        assert call.raw_arguments == expected.get("raw_arguments", "")
    assert reply.raw_finish_reason == expect["finish"]
    assert reply.refusal == expect.get("refusal")
    assert {source.url for source in reply.sources} == set(expect["source_urls"])
    for name in ("input", "output", "cache_read", "cache_write"):
        assert getattr(reply.usage, f"{name}_tokens") == (expect["usage"] or {}).get(name, 0)


def opaque_values(node):
    if isinstance(node, list):
        return set().union(*map(opaque_values, node))
    if not isinstance(node, dict):
        return set()
    here = {value for key, value in node.items() if key in OPAQUE and isinstance(value, str)}
    return here - {""} | opaque_values(list(node.values()))


def assert_echoed(case, model, reply):
    """Whatever the accepted follow-up echoed of this reply, ours echoes too."""
    results = [ToolResult(call.id, call.name, (Text("Done."),)) for call in reply.tool_calls]
    history = [QUESTION, Message("assistant", reply.parts, reply.origin)]
    if reply.finish_reason != "pause":
        history.append(Message("tool", tuple(results)) if results else QUESTION)
    ours = opaque_values(model.prepare(Request(messages=history)).body)
    earlier = opaque_values(case.get("request", {}))
    accepted = {
        value
        for value in opaque_values(case["next_request"]) - earlier
        if value == reply.reasoning or json.dumps(value)[1:-1] in case["body"]
    }
    assert accepted <= ours


async def test_a_recording_gives_its_result_however_it_is_cut(path):
    case = json.loads(path.read_text(encoding="utf-8"))
    expect = case["expect"]
    async with Server() as server:
        model = model_for(case, server)
        for chunks in chunkings(case["body"].encode()):
            server.script.append(Verbatim(chunks, case["status"], case["content_type"]))
            events = []
            try:
                reply = await model.complete(Request(messages=[QUESTION]), events.append)
            except ModelError as error:
                assert {"status": error.status, "message": error.message} == expect.get("error")
                assert isinstance(error, ContextOverflow) == ("overflow" in path.name)
            else:
                assert_expected(reply, expect, events)
    if "next_request" in case and "error" not in expect:
        assert_echoed(case, model, reply)
