"""Responses that break, stall or report errors."""

import asyncio
import json
import time
import traceback
from email.utils import formatdate

import pytest

from tests.models.conversations import ask, chat_stream, read, said, sse
from tests.support.server import PROTOCOLS, Answer, Call, Fail, Server, Verbatim
from treadle.errors import ContextOverflow, MediaRefused, ModelError
from treadle.models import Model
from treadle.models.model import _DEFAULTS
from treadle.types import Image, Message, Retrying, TextDelta

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setitem(_DEFAULTS, "retry_delay", 0.001)


@every_protocol
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("fault", ["drop", "end", "error"])
async def test_an_unfinished_reply_is_discarded_and_asked_for_again(protocol, stream, fault):
    broken = Answer(["Sending it.", Call("refund", {"cents": 5})], fault=fault)
    events = []
    async with Server(broken, "Done.") as server:
        reply = await server.model(protocol, stream=stream).complete(ask(), events.append)
    assert (reply.text, reply.tool_calls) == ("Done.", [])
    assert server.requests[0].body == server.requests[1].body
    after = events[[type(event) for event in events].index(Retrying) :]
    assert [event.text for event in after if type(event) is TextDelta] == ["Done."]


@every_protocol
async def test_keep_alive_comments_do_not_hold_off_the_stall_timer(protocol):
    async with Server(Answer("Half", fault="hang")) as server:
        with pytest.raises(ModelError, match=r"no event for 0\.1 s") as caught:
            await server.model(protocol, stall_timeout=0.1, max_retries=0).complete(ask())
    assert caught.value.retryable


async def test_pings_do_not_hold_off_the_stall_timer():
    async def pings(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        for _ in range(1000):
            if writer.is_closing():
                break
            writer.write(b'event: ping\ndata: {"type": "ping"}\n\n')
            await asyncio.sleep(0.01)
        writer.close()

    async with await asyncio.start_server(pings, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        model = Model("m", protocol="anthropic", base_url=url, stall_timeout=0.1, max_retries=0)
        with pytest.raises(ModelError, match="no event"):
            await model.complete(ask())


async def test_a_reply_may_outlast_the_stall_timeout_while_events_come():
    async with Server(Answer("x" * 40, piece=1, delay=0.03)) as server:
        reply = await server.model(stall_timeout=1, max_retries=0).complete(ask())
    assert reply.text == "x" * 40


@pytest.mark.parametrize("then", ["drop", "hang"])
async def test_what_happens_after_the_end_marker_does_not_matter(then):
    assert (await read(chat_stream({"content": "Hi"}), then=then)).text == "Hi"


async def test_a_finish_reason_completes_a_stream_with_no_marker_or_last_blank_line():
    body = sse({"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]})
    assert (await read(body.rstrip())).text == "Hi"


async def test_the_wait_that_a_provider_asks_for_is_announced():
    events = []
    async with Server(
        Fail(429, headers={"retry-after-ms": "50"}), Fail(503, headers={}), "Hi"
    ) as s:
        assert (await s.model().complete(ask(), events.append)).text == "Hi"
    first, second = [event for event in events if type(event) is Retrying]
    assert (first.attempt, second.attempt) == (1, 2)
    assert 0.05 <= first.delay < 0.06
    assert "429" in first.reason


async def test_retries_are_bounded():
    async with Server(default=Fail(500, "Broken.")) as server:
        with pytest.raises(ModelError, match="HTTP 500: Broken"):
            await server.model(max_retries=2).complete(ask())
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "fail",
    [
        Fail(429, code="insufficient_quota"),
        Fail(429, code="1113"),
        Fail(429, code="exceeded_current_quota_error"),
        Fail(429, headers={"retry-after": "7200"}),
        Fail(429, headers={"retry-after": formatdate(time.time() + 86400, usegmt=True)}),
        Fail(500, headers={"x-should-retry": "false"}),
        Fail(402),
        Fail(400),
    ],
)
async def test_a_failure_that_waiting_will_not_mend_is_raised_at_once(fail):
    async with Server(fail, "Too late.") as server:
        with pytest.raises(ModelError) as caught:
            await server.model().complete(ask())
    assert (caught.value.status, len(server.requests)) == (fail.status, 1)


async def test_geminis_wait_is_read_from_the_body():
    error = {"message": "Slow down.", "details": [{"retryDelay": "34.5s"}]}
    with pytest.raises(ModelError) as caught:
        await read({"error": error}, "gemini", status=429)
    assert (caught.value.retryable, caught.value.retry_after) == (True, 34.5)


@every_protocol
@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"error": {"message": "No way"}}, 200),
        ({"error": "No way"}, 200),
        ({"base_resp": {"status_code": 1004, "status_msg": "No way"}}, 200),
        ({"detail": "No way"}, 401),
        ('[{"error": {"message": "No way"}}]', 400),
        (sse({"error": {"message": "No way"}}), 200),
        ('event: error\ndata: {"message": "No way"}\n\n', 200),
        ('event: error \ndata: {"message": "No way"}\n\n', 200),
        ('error: {"message": "No way"}\n\n', 200),
        ("<html><style>p {}</style><h1>No\n way</h1></html>", 200),
        ("<html><h1>No way</h1></html>", 502),
        ("No way", 200),
        ("No\x1bway", 503),
    ],
)
async def test_an_error_in_any_wrapping_gives_the_providers_message(protocol, body, status):
    with pytest.raises(ModelError) as caught:
        await read(body, protocol, status=status)
    assert (caught.value.message, caught.value.status) == ("No way", status)


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("openai-chat", chat_stream({"content": "Ha"}, finish="insufficient_system_resource")),
        ("anthropic", {"content": [], "stop_reason": "schema_enforcement_failed"}),
        ("gemini", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}),
        ("openai-responses", sse({"type": "response.failed", "response": {"status": "failed"}})),
    ],
)
async def test_a_finish_reason_that_means_failure_is_an_error(protocol, body):
    with pytest.raises(ModelError) as caught:
        await read(body, protocol)
    assert caught.value.retryable


@pytest.mark.parametrize(
    "fail",
    [
        Fail(400, "Too much.", code="context_length_exceeded"),
        Fail(400, "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000"),
        Fail(413, "Request exceeds the maximum allowed number of bytes."),
        Fail(400, "Range of input length should be [1, 129024]"),
        Fail(400, "Invalid request: Your request exceeded model token limit: 262144"),
        Fail(400, "invalid params, context window exceeds limit (2013)"),
        Fail(400, "Prompt 超长", code="1261"),
        Fail(400, "Total tokens of image and text exceed max message tokens."),
        Fail(500, "the request exceeds the available context size, try increasing it"),
    ],
)
async def test_overflow_is_known_in_each_providers_words(fail):
    async with Server(fail) as server:
        with pytest.raises(ContextOverflow):
            await server.model().complete(ask())


@every_protocol
async def test_a_full_window_is_an_overflow(protocol):
    async with Server(window=100) as server:
        with pytest.raises(ContextOverflow):
            await server.model(protocol).complete(ask(Message("user", "word " * 200)))


async def test_a_rate_limit_that_speaks_of_tokens_is_not_an_overflow():
    fail = Fail(429, "Rate limit: the prompt is too long for your tokens per minute.")
    async with Server(fail, "Hi") as server:
        assert (await server.model().complete(ask())).text == "Hi"


async def test_media_are_blamed_only_if_the_request_has_some():
    async with Server(Fail(400, "Unknown parameter: image_size"), images=False) as server:
        with pytest.raises(MediaRefused):
            await server.model().complete(ask(Message("user", (Image(b"png"),))))
        with pytest.raises(ModelError) as caught:
            await server.model().complete(ask())
    assert type(caught.value) is ModelError


@every_protocol
@pytest.mark.parametrize("stream", [True, False])
async def test_a_call_that_the_cap_cut_is_not_repaired_and_history_stays_sendable(protocol, stream):
    parts = ["Deleting.", Call("add", {"a": 1}), Call("shell", '{"command": "rm -rf /tmp/build')]
    async with Server(Answer(parts, finish="length"), "Sorry.") as server:
        model = server.model(protocol, stream=stream)
        reply = await model.complete(ask())
        await model.complete(ask(Message("user", "Go."), said(reply), Message("user", "Again.")))
    whole, *cut = reply.tool_calls
    assert (reply.finish_reason, whole.arguments, whole.cut_off) == ("length", {"a": 1}, False)
    # Gemini leaves out a call that it did not finish.
    assert [(c.arguments, c.cut_off) for c in cut] == [(None, True)] * (protocol != "gemini")


async def test_a_cap_just_after_the_name_is_not_a_call_with_no_arguments():
    async with Server(Answer(Call("reset", ""), finish="length")) as server:
        (call,) = (await server.model().complete(ask())).tool_calls
    assert (call.arguments, call.cut_off) == (None, True)


async def test_half_a_call_is_not_repaired_whatever_the_finish_reason_says():
    async with Server(Call("shell", '{"command": "rm -rf /')) as server:
        (call,) = (await server.model().complete(ask())).tool_calls
    assert (call.arguments, call.raw_arguments) == (None, '{"command": "rm -rf /')


@pytest.mark.parametrize("stream", [True, False])
async def test_a_reply_past_the_size_limit_is_refused_once(stream):
    async with Server(default=Answer("x" * 50_000, piece=5000)) as server:
        with pytest.raises(ModelError, match="max_reply_bytes"):
            await server.model(stream=stream, max_reply_bytes=20_000).complete(ask())
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("openai-chat", {"choices": [{"message": {}}], "usage": {"prompt_tokens": [1]}}),
        ("anthropic", {"content": [{"type": "tool_use", "id": 7, "name": "f"}]}),
        ("gemini", {"candidates": [{"content": {"parts": [{"functionCall": "f"}]}}]}),
        ("openai-responses", {"output": [{"type": "message", "content": [None]}]}),
    ],
)
async def test_a_field_of_the_wrong_type_is_a_model_error(protocol, body):
    with pytest.raises(ModelError, match="not in this protocol"):
        await read(body, protocol)


async def test_counts_written_as_floats_become_integers():
    reply = await read({"choices": [{"message": {}}], "usage": {"prompt_tokens": 5.0}})
    assert repr(reply.usage) == "Usage(input_tokens=5)"


async def test_a_listeners_own_bug_is_not_blamed_on_the_model():
    with pytest.raises(AttributeError):
        await read(chat_stream({"content": "Hi"}), emit=lambda event: event.missing)


async def test_an_unreachable_server_is_named():
    async with Server() as server:
        model = server.model(max_retries=0)
    with pytest.raises(ModelError, match=f"Cannot reach http://127.0.0.1:{server.port}"):
        await model.complete(ask())


async def test_a_key_follows_no_redirect_and_is_in_no_error():
    key = "sk-" + "secret" * 3
    async with Server(default="Stolen.") as other:
        moved = Verbatim("", 307, headers={"Location": f"{other.url}/chat/completions"})
        quoted = Verbatim(json.dumps({"error": f"Bad key {key}"}), 401)
        async with Server(moved, quoted) as server:
            model = server.model(api_key=key)
            for expected in ("Redirected", "Bad key"):
                with pytest.raises(ModelError, match=expected) as caught:
                    await model.complete(ask())
                assert key not in "".join(traceback.format_exception(caught.value))
    assert not other.connections
    assert key not in f"{model} {vars(model).get('_options')} {model.ref} {model.prepare(ask())}"


async def test_fallbacks_take_over_in_order_but_not_from_an_overflow():
    events = []
    async with Server(default=Fail(503), window=100) as down, Server(Fail(401), "Here.") as up:
        model = down.model(max_retries=0, fallbacks=[up.model(), up.model("anthropic")])
        assert (await model.complete(ask(), events.append)).text == "Here."
        with pytest.raises(ContextOverflow):
            await model.complete(ask(Message("user", "word " * 200)))
    assert [seen.protocol for seen in up.requests] == ["openai-chat", "anthropic"]
    assert sum(type(event) is Retrying for event in events) == 2


async def test_a_cancel_in_mid_reply_is_a_cancel_and_the_next_request_works():
    begun = asyncio.Event()
    async with Server(Answer("Half", fault="hang"), "Whole.") as server:
        model = server.model()
        task = asyncio.create_task(model.complete(ask(), lambda event: begun.set()))
        await begun.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await model.complete(ask())).text == "Whole."
