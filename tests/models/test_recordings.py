"""Real responses of real providers, replayed over HTTP.

They are not in this repository. `TREADLE_RECORDINGS` lists their folders, as `PATH` does. Without
it the tests are skipped. No clone can install them, so `TREADLE_NO_SKIPS` allows that.
"""

import json
import os
import random
import re
from base64 import b64decode
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from pathlib import Path

import pytest
from botocore.session import Session

from tests.support.bedrock import EVENTS, Bedrock
from tests.support.server import Server, Verbatim
from treadle.errors import ContextOverflow, ModelError
from treadle.models import Model, Request
from treadle.models.http.sign_in import AwsAuth
from treadle.types import (
    CodeExecution,
    HostedProgress,
    Message,
    ReasoningDelta,
    Settings,
    Text,
    TextDelta,
    ToolResult,
)

FOLDERS = [Path(it) for it in os.environ.get("TREADLE_RECORDINGS", "").split(os.pathsep) if it]
QUESTION = Message("user", "A question.")
OPAQUE = {"signature", "thoughtSignature", "thought_signature", "encrypted_content", "data"}
OPAQUE |= {"encrypted_index", "reasoning_content", "reasoning", "phase", "container"}
OPAQUE |= {"redactedContent", "toolUseId", "namespace", "container_id"}


def pytest_generate_tests(metafunc):
    if not FOLDERS:
        absent = pytest.mark.skip("The providers' recordings are absent: set TREADLE_RECORDINGS.")
        metafunc.parametrize("path", [pytest.param(None, marks=absent, id="absent")])
        return
    pattern = "sigv4.json" if "signing" in metafunc.function.__name__ else "*/*.json"
    paths = sorted(path for folder in FOLDERS for path in folder.glob(pattern))
    assert paths or pattern == "sigv4.json", f"{FOLDERS} have no PROTOCOL/NAME.json."
    metafunc.parametrize("path", paths, ids=lambda path: path.stem)


def body_of(case):
    return b64decode(case["body"]) if case["content_type"] == EVENTS else case["body"].encode()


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
    hosted = [{"id": call.id, "name": call.name} for call in reply.hosted_calls]
    assert hosted == expect.get("hosted_calls", [])
    live = {event.call.id: event.call for event in events if type(event) is HostedProgress}
    assert list(live.values()) == reply.hosted_calls
    assert [
        {"media_type": it.media_type, "bytes": len(it.data), "sha256": sha256(it.data).hexdigest()}
        for it in reply.images
    ] == expect.get("images", [])
    assert reply.refusal == expect.get("refusal")
    pages = {source.url for source in reply.sources if not source.url.startswith("file:")}
    assert pages == set(expect["source_urls"])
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
    runs_code = "container" in case["next_request"]
    settings = Settings(hosted_tools=(CodeExecution(),) if runs_code else None)
    ours = opaque_values(model.prepare(Request(messages=history, settings=settings)).body)
    earlier = opaque_values(case.get("request", {}))
    recorded = body_of(case).decode(errors="replace")
    accepted = {
        value
        for value in opaque_values(case["next_request"]) - earlier
        if value == reply.reasoning or json.dumps(value)[1:-1] in recorded
    }
    assert accepted <= ours


def hosted_calls_in(case):
    """Read from the body, for the recordings whose `expect` was written without them."""
    found, text = {}, body_of(case).decode(errors="replace")
    documents = re.findall(r"(?m)^data: ?(\{.*)", text) or [text]

    def note(node):
        kind = node.get("type")
        if kind in ("server_tool_use", "web_search_call", "code_interpreter_call") and "id" in node:
            found[node["id"]] = node.get("name", kind.removesuffix("_call"))
        elif "toolCall" in node:
            found[node["toolCall"]["id"]] = node["toolCall"]["toolType"]
        return node

    for document in documents:
        with suppress(ValueError):
            json.loads(document, object_hook=note)
    return [{"id": id, "name": name} for id, name in found.items()]


async def test_a_recording_gives_its_result_however_it_is_cut(path):
    case = json.loads(path.read_text(encoding="utf-8"))
    expect = {"hosted_calls": hosted_calls_in(case)} | case["expect"]
    async with (Bedrock if case["protocol"] == "bedrock-converse" else Server)() as server:
        model = model_for(case, server)
        if "request_path" in case:
            assert model.prepare(Request(messages=[QUESTION])).url.endswith(case["request_path"])
        for chunks in chunkings(body_of(case)):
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


def can_be_sent(vector):
    """Whether Treadle could send this request: one value a header, and an encoded, plain path."""
    context, (head, _, _) = vector["context"], vector["request"].partition("\n\n")
    first, *lines = head.strip().split("\n")
    names = [line.partition(":")[0] for line in lines if not line.startswith(" ")]
    has_options = context["sign_body"] or context.get("omit_session_token")
    is_encoded = first.isascii() or "?" not in first
    return context["normalize"] and not has_options and is_encoded and len({*names}) == len(lines)


async def test_aws_signing_vectors(path, monkeypatch):
    vectors = [*filter(can_be_sent, json.loads(path.read_text(encoding="utf-8"))["vectors"])]
    signed = {}
    for vector in vectors:
        context, (head, _, body) = vector["context"], vector["request"].partition("\n\n")
        first, *lines = head.strip().split("\n")
        method, _, target = first.removesuffix(" HTTP/1.1").partition(" ")
        (session := Session()).set_credentials(*context["credentials"].values())
        session.set_config_variable("region", context["region"])
        (auth := AwsAuth(session)).service = context["service"]
        now = datetime.fromisoformat(context["timestamp"])
        monkeypatch.setattr("botocore.auth.get_current_datetime", lambda now=now: now)
        headers = dict(line.split(":", 1) for line in lines)
        url = f"https://{headers.pop('Host')}{target}"
        added = await auth.sign(method, url, headers, body.encode())
        signed[vector["name"]] = added["Authorization"]
    assert len(vectors) > 20
    assert signed == {vector["name"]: vector["authorization"] for vector in vectors}
