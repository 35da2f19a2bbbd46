"""Tools that a provider runs itself, audio, and files by id."""

import asyncio
import base64
import io
import json
from shutil import copytree

import pytest
from anthropic.types.beta import BetaToolUnionParam
from google.genai import types as google
from openai.types.responses import ResponseInputItemParam, ToolChoiceMcpParam, ToolParam
from pydantic import TypeAdapter
from rich.console import Console

from tests.support.server import Call, Fail, Server, Verbatim
from tests.support.waiting import until
from treadle import (
    Agent,
    CodeExecution,
    ConfigError,
    File,
    FileSearch,
    HostedCall,
    HostedMCP,
    HostedProgress,
    Image,
    ImageGeneration,
    Message,
    Model,
    Request,
    ToolSearch,
    ToolSpec,
    WebFetch,
)
from treadle.cli.display import Display
from treadle.web.attachments import find_attachment
from treadle.web.tool_facts import ToolFacts
from treadle.web.transcript import Transcript

PNG = b"\x89PNG\r\n\x1a\n a chart"
PNG64 = base64.b64encode(PNG).decode()
URL = "https://bank.example/mcp"
BANK = HostedMCP("bank", URL)
WIKI = HostedMCP("wiki", URL, tools=("read",), read_only=True)
SPECS = tuple(ToolSpec(name, "Do it.", {"type": "object"}) for name in ("rare", "usual"))
CLAUDE, GPT, GEMINI = "claude-sonnet-5-6", "gpt-6.2-sol", "gemini-4-neon"


def whole(body):
    return Verbatim(json.dumps(body), content_type="application/json")


def output(*items):
    return whole({"status": "completed", "output": items})


def prepared(name, *content, tools=(), **options):
    request = Request(messages=[Message("user", content or "Hello")], tools=tools)
    return Model(name, **options).prepare(request)


# What is sent.


def test_claudes_tools_are_as_its_sdk_declares():
    hosted = [CodeExecution(), WebFetch(options={"max_uses": 2}), ToolSearch(("usual",)), WIKI]
    sent = prepared(CLAUDE, tools=SPECS, hosted_tools=hosted, headers={"Anthropic-Beta": "mine"})
    tools = sent.body["tools"]
    assert [TypeAdapter(BetaToolUnionParam).validate_python(it) for it in tools] == tools
    assert [it.get("defer_loading") for it in tools] == [True] + [None] * 5
    assert (tools[3]["max_uses"], tools[5]["configs"]) == (2, {"read": {"enabled": True}})
    assert sent.body["mcp_servers"] == [{"type": "url", "name": "wiki", "url": URL}]
    assert sent.headers["Anthropic-Beta"] == "mine,mcp-client-2025-11-20"


def test_openais_tools_are_as_its_sdk_declares():
    hosted = [CodeExecution(), FileSearch("vs_1"), ImageGeneration(), ToolSearch(), BANK, WIKI]
    body = prepared(GPT, tools=SPECS, hosted_tools=hosted).body
    adapter = TypeAdapter(ToolParam)
    assert [adapter.validate_python(it).keys() for it in body["tools"]] == [
        it.keys() for it in body["tools"]
    ]
    assert [it.get("require_approval") for it in body["tools"]] == [None] * 6 + ["always", "never"]
    assert body["tools"][3]["vector_store_ids"] == ["vs_1"]
    assert body["include"][1:] == ["code_interpreter_call.outputs", "file_search_call.results"]
    assert "tools" not in prepared(GPT, hosted_tools=[ToolSearch()]).body


def test_geminis_tools_are_as_its_sdk_declares():
    hosted = [CodeExecution(), WebFetch(), FileSearch(("fileSearchStores/a",)), ImageGeneration()]
    body = prepared(GEMINI, tools=SPECS, hosted_tools=hosted, seed=3).body
    assert len([google.Tool.model_validate(it) for it in body["tools"]]) == 4
    assert body["generationConfig"] == {"seed": 3, "responseModalities": ["TEXT", "IMAGE"]}
    assert body["toolConfig"] == {"includeServerSideToolInvocations": True}


@pytest.mark.parametrize(
    ("name", "tool", "words"),
    [
        (CLAUDE, ImageGeneration(), "openai-responses or gemini"),
        ("deepseek-flash", CodeExecution(), "has no CodeExecution"),
        (CLAUDE, BANK, "unasked"),
        (GPT, {"type": "file_search"}, "stores"),
        (GPT, {"type": "mcp", "name": "a", "url": URL, "aproval": False}, "aproval"),
        (GPT, CodeExecution, "hosted_tools"),
    ],
)
def test_a_tool_that_cannot_work_is_an_error(name, tool, words):
    with pytest.raises(ConfigError, match=words):
        prepared(name, hosted_tools=[tool])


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


async def test_claudes_container_is_used_again_until_it_has_expired():
    ran = {"content": [{"type": "text", "text": "Saved."}], "container": {"id": "box"}}
    script = whole(ran | {"stop_reason": "end_turn"}), "Read.", Fail(404, "Container box not found")
    async with Server(*script, default="Anew.") as server:
        agent = Agent(server.model("anthropic", hosted_tools=[CodeExecution()]), store="memory")
        for _ in range(4):
            await agent.run("Go on.", session="s")
    assert [it.body.get("container") for it in server.requests] == [None, "box", "box", None, None]


# Hosted MCP.

PAY = {"server_label": "bank", "name": "pay", "arguments": '{"iban":"DE1","cents":5}'}
ASKS = output(THOUGHT, {"type": "mcp_approval_request", "id": "mcpr_1", **PAY})
PAID = output({"type": "mcp_call", "id": "mcp_1", "output": "Paid.", **PAY})


def approvals(server):
    items = [item for seen in server.requests for item in seen.body.get("input", ())]
    return [item for item in items if item.get("type") == "mcp_approval_response"]


def banker(server, tool=BANK, fallbacks=(), **options):
    model = server.model(
        "openai-responses",
        hosted_tools=[tool],
        mcp_tokens={URL: "s3cret-token"},
        fallbacks=fallbacks,
    )
    return Agent(model, **{"store": "memory"} | options)


async def test_an_approval_is_ours_and_is_sent_once_whatever_the_next_step_meets():
    trail = []
    async with Server(ASKS, PAID, *[Fail()] * 4, "It is paid.") as server:
        plugins = [lambda host: host.on_audit(trail.append)]
        agent = banker(server, fallbacks=[server.model("anthropic")], plugins=plugins)
        [request] = (await agent.run("Pay.", session="s")).pending
        assert (request.tool, request.arguments["cents"]) == ("bank.pay", 5)
        assert not approvals(server)
        result = await agent.session("s").approve(request.id, by="ada")
        logged = repr(await agent.session("s").events())
    assert (result.text, server.requests[-1].results) == ("It is paid.", ["Paid."])
    assert [it["approval_request_id"] for it in approvals(server)] == ["mcpr_1"]
    assert [record.outcome for record in trail] == ["waiting", "started", "ok"]
    sent = server.requests[1].body
    assert [TypeAdapter(ResponseInputItemParam).validate_python(it) for it in sent["input"]]
    assert sent["tools"][0]["authorization"] == "s3cret-token"
    assert "s3cret" not in logged + repr(
        agent.model.prepare(Request(messages=[Message("user", "a")]))
    )


async def test_a_rejected_call_is_never_approved():
    async with Server(ASKS, "Not paid.") as server:
        agent = banker(server)
        [request] = (await agent.run("Pay.", session="s")).pending
        await agent.session("s").reject(request.id, reason="Too much.")
    assert "Too much." in server.requests[1].results[0]
    assert not approvals(server)


async def test_a_policy_judges_a_hosted_call_that_needs_no_person():
    async with Server(ASKS, "Not paid.") as server:
        unasked = HostedMCP("bank", URL, approval=False)
        result = await banker(server, unasked, policies=[lambda *_: "No payments."]).run("Pay.")
    assert (result.calls[0].outcome, approvals(server)) == ("denied", [])


@pytest.mark.parametrize(
    "fault",
    [
        Fail(),
        Fail(400, "include is not supported"),
        Verbatim("data: {}\n\n", then="drop"),
        output(),
        output({"type": "mcp_call", "error": {"type": "http_error", "code": 504}, **PAY}),
    ],
)
async def test_a_lost_answer_leaves_the_outcome_open_and_a_repeat_waits(fault):
    async def again(turn, request, send):
        try:
            return await send(request)
        except Exception:
            return await send(request)

    async with Server(ASKS, fault, ASKS) as server:
        agent = banker(
            server,
            HostedMCP("bank", URL, approval=False),
            [server.model("openai-responses")],
            plugins=[lambda host: host.around_request(again)],
        )
        result = await agent.run("Pay.", session="s")
    assert (result.calls[0].outcome, result.status) == ("unknown", "waiting")
    assert len(approvals(server)) == len(await agent.unsettled()) == 1


async def test_a_resume_after_a_crash_does_not_approve_again(tmp_path):
    async with Server(ASKS, Verbatim(": wait\n\n", then="hang"), "I cannot tell.") as server:
        agent = banker(server, store=f"{tmp_path}/first/", approver=lambda _: True)
        running = asyncio.create_task(agent.run("Pay.", session="s"))
        await until(lambda: approvals(server))
        copytree(tmp_path / "first", tmp_path / "second")  # What a kill would leave.
        running.cancel()
        await asyncio.wait([running])
        async with agent, banker(server, store=f"{tmp_path}/second/") as restarted:
            result = await restarted.session("s").resume()
    assert (result.calls[0].outcome, len(approvals(server))) == ("unknown", 1)


async def test_an_approver_may_change_the_arguments():
    async with Server(ASKS, PAID, "Paid less.") as server:
        agent = banker(server)
        [request] = (await agent.run("Pay.", session="s")).pending
        await agent.session("s").approve(request.id, arguments={"cents": 2})
    assert server.requests[1].body["input"][1]["arguments"] == '{"iban":"DE1","cents":2}'


async def test_a_model_cannot_call_the_server_by_writing_the_name():
    async with Server(Call("bank.pay", {"cents": 5}), "No.") as server:
        result = await banker(server, HostedMCP("bank", URL, approval=False)).run("Pay.")
    assert (result.calls[0].outcome, approvals(server)) == ("invalid", [])


def test_raw_lists_add_to_what_the_settings_need():
    more = {"include": ["message.output_text.logprobs", "reasoning.encrypted_content"]}
    assert prepared(GPT, options=more).body["include"] == more["include"][::-1]
    body = prepared(GPT, options={"include": more["include"][:1]}).body
    assert body["include"] == more["include"][::-1]
    assert "include" not in prepared(GPT, options={"include": None}).body


async def test_a_hosted_servers_tool_can_be_forced_once():
    async with Server(ASKS, PAID, "It is paid.") as server:
        agent = banker(server, approver=lambda _: True)
        with pytest.raises(ConfigError, match=r"bank\.TOOL") as refused:
            await agent.run("Pay.", force_tool="pay")
        await agent.run("Pay.", force_tool="bank.pay")
    assert "recall" not in str(refused.value)
    forced = {"type": "mcp", "server_label": "bank", "name": "pay"}
    assert [it.body.get("tool_choice") for it in server.requests] == [forced, None, None]
    assert TypeAdapter(ToolChoiceMcpParam).validate_python(forced)


async def test_claude_is_asked_in_words_for_a_hosted_servers_tool():
    async with Server("Read.") as server:
        agent = Agent(server.model("anthropic", hosted_tools=[WIKI]))
        with pytest.raises(ConfigError, match=r"wiki\.read"):
            await agent.run("Go.", force_tool="wiki.write")
        await agent.run("Go.", force_tool="wiki.read")
    assert "tool_choice" not in (body := server.requests[0].body) and "wiki.read" in str(body)


def test_search_fields_go_into_each_providers_own_tool():
    only = {"allowed_domains": ["a.example"]}
    [tool] = prepared(GPT, web_search={"filters": only}).body["tools"]
    assert TypeAdapter(ToolParam).validate_python(tool) == {"type": "web_search", "filters": only}
    assert prepared(CLAUDE, web_search=only).body["tools"][0].items() > only.items()
    fields = {"excludeDomains": ["a.example"]}
    assert prepared(GEMINI, web_search=fields).body["tools"] == [{"googleSearch": fields}]
    fields = {"search_context_size": "low"}
    chat = prepared(GPT, protocol="openai-chat", web_search=fields)
    assert chat.body["web_search_options"] == fields
    for name, fields in [("openrouter:a/b", only), (GPT, {})]:
        with pytest.raises(ConfigError):
            prepared(name, web_search=fields)


async def test_a_connector_takes_the_place_of_an_address():
    mail = HostedMCP("bank", connector="connector_gmail")
    async with Server(ASKS, PAID, "Sent.") as server:
        tokens = {"connector_gmail": "s3cret-token"}
        model = server.model("openai-responses", hosted_tools=[mail], mcp_tokens=tokens)
        agent = Agent(model, store="memory", approver=lambda _: True)
        assert (await agent.run("Go.", session="s")).calls[0].text == "Paid."
    tool = TypeAdapter(ToolParam).validate_python(server.requests[1].body["tools"][0])
    assert (tool["connector_id"], tool["authorization"]) == ("connector_gmail", "s3cret-token")
    assert "server_url" not in tool and "s3cret" not in repr(await agent.session("s").events())
    for name, wrong in [(CLAUDE, mail), (GPT, HostedMCP("bank"))]:
        with pytest.raises(ConfigError, match="`url`"):
            prepared(name, hosted_tools=[wrong])
