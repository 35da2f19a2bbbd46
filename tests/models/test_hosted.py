"""Tools that a provider runs itself, audio, and files by id."""

import base64
import io
import json

import pytest
from rich.console import Console

from tests.support.server import Fail, Server, Verbatim
from treadle import (
    Agent,
    File,
    HostedCall,
    HostedProgress,
    Image,
    Message,
    Model,
    Request,
)
from treadle.cli.display import Display
from treadle.web.attachments import find_attachment
from treadle.web.tool_facts import ToolFacts
from treadle.web.transcript import Transcript

PNG = b"\x89PNG\r\n\x1a\n a chart"
PNG64 = base64.b64encode(PNG).decode()
CLAUDE, GPT, GEMINI = "claude-sonnet-5-6", "gpt-6.2-sol", "gemini-4-neon"


def whole(body):
    return Verbatim(json.dumps(body), content_type="application/json")


def output(*items):
    return whole({"status": "completed", "output": items})


def prepared(name, *content, tools=(), **options):
    request = Request(messages=[Message("user", content or "Hello")], tools=tools)
    return Model(name, **options).prepare(request)


# What is sent.


@pytest.mark.parametrize(
    ("name", "part", "sent"),
    [
        (CLAUDE, File(id="file_1"), '"source": {"type": "file", "file_id": "file_1"}'),
        (GPT, File(id="f", media_type="text/csv"), '{"type": "input_file", "file_id": "f"}'),
        (CLAUDE, File(id="f", media_type="text/csv"), '{"type": "container_upload"'),
        (GPT, Image(id="f"), '{"type": "input_image", "file_id": "f"'),
        ("qwen-plus", File(id="f"), '"file": {"file_id": "f"}'),
        ("qwen-plus", File(b"ID3", "audio/mpeg"), '{"data": "SUQz", "format": "mp3"}'),
        (GEMINI, File(b"ID3", "audio/mpeg"), '{"mimeType": "audio/mpeg", "data": "SUQz"}'),
        (GEMINI, File(id="files/a"), 'googleapis.com/v1beta/files/a"'),
    ],
)
def test_audio_and_files_by_id(name, part, sent):
    assert sent in json.dumps(prepared(name, part).body)


@pytest.mark.parametrize("protocol", ["anthropic", "openai-responses"])
async def test_audio_that_a_model_cannot_take_is_reported(protocol):
    async with Server("I heard nothing.") as server:
        sound = File(b"RIFF", "audio/wav")
        result = await Agent(server.model(protocol)).run(["Listen.", sound])
    assert result.left_out == (sound,)
    Display(Console(file=(shown := io.StringIO()))).left_out(result.left_out)
    assert "did not get all of this part of your message: [audio/wav" in shown.getvalue()


@pytest.mark.parametrize(
    ("status", "words"),
    [(404, "File not found: file_1"), (403, "You do not have permission to access the File x")],
)
async def test_an_upload_that_has_gone_does_not_end_the_session(status, words):
    async with Server(Fail(status, words), "It is gone.") as server:
        result = await Agent(server.model("gemini")).run(["Read.", File(id="file_1")])
    assert result.left_out == (File(id="file_1"),)


# What comes back.

THOUGHT = {"type": "reasoning", "id": "rs_1", "encrypted_content": "x", "summary": []}
CHART = output(
    {
        "type": "code_interpreter_call",
        "id": "ci_1",
        "code": "plot()",
        "outputs": [
            {"type": "image", "url": f"data:image/png;base64,{PNG64}"},
            {"type": "logs", "logs": "drawn"},
        ],
    },
    THOUGHT,
    {"type": "image_generation_call", "id": "ig_1", "result": PNG64},
)


async def test_calls_and_images_are_in_the_result_the_stream_the_page_and_the_terminal(tmp_path):
    async with Server(CHART, "Bluer.") as server:
        agent = Agent(server.model("openai-responses"), store=tmp_path / "log.db")
        page = Transcript(ToolFacts(agent), None, True, "s")
        display, live = Display(Console(file=(shown := io.StringIO()))), []
        async with agent.stream("Draw.", session="s") as run:
            async for event in run:
                display.show(event)
                live += [event] * (type(event) is HostedProgress)
        for event in await agent.session("s").events():
            if type(event).__name__ == "Replied":
                page.add(live[0])
                assert page.snapshot().messages[-1].status == "running"
            page.add(event)
        await agent.run("Make it blue.", session="s")

    logs = '[{"type":"logs","logs":"drawn"}]'
    code = HostedCall("ci_1", "code_interpreter", {"code": "plot()"}, logs)
    assert (run.result.hosted_calls[0], run.result.images) == (code, [Image(PNG)] * 2)
    assert shown.getvalue().count('→ code_interpreter(code="plot()")') == 1
    assert "made an image" in shown.getvalue()
    _, first, second, reply = page.snapshot().messages
    assert (first.kind, first.result, second.name) == ("hosted", logs, "image_generation")
    assert await find_attachment(agent.session("s"), reply.attachments[0].id) == Image(PNG)
    # With nothing stored on the server, an image goes back as data, once.
    assert server.requests[1].media == 2
    assert json.dumps(server.requests[1].body).count(PNG64) == 2
    assert "ig_1" not in json.dumps(server.requests[1].body)
    await agent.aclose()


async def test_gemini_gets_its_image_back_signed_and_others_get_it_from_the_user():
    signature = "sig-gemini".ljust(24, "0")
    part = {"inlineData": {"mimeType": "image/png", "data": PNG64}, "thoughtSignature": signature}
    drawn = whole({"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]})
    async with Server(drawn, default="Seen.") as server:
        agent = Agent(server.model("gemini"), store="memory")
        await agent.run("Draw.", session="s")
        await agent.run("Again.", session="s")
        await agent.run("And you?", session="s", model=server.model("anthropic"))
    assert server.requests[1].body["contents"][1] == {"role": "model", "parts": [part]}
    assert server.requests[2].body["messages"][2]["content"][1]["type"] == "image"
