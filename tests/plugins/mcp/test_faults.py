import asyncio
import logging
import os
import signal
import sys

import pytest
from aiohttp import web

from tests.plugins.mcp.faulty import NAMES
from tests.plugins.mcp.peers import Site, alive, call, names
from tests.support.server import Call
from tests.support.waiting import until
from treadle import ConfigError

TOKEN = "sk-live-0123456789"


async def test_a_death_fails_pending_calls_and_the_next_call_reconnects(connect, journal, caplog):
    agent = connect({"s": journal.stdio()})
    helper = (await call(agent, "s.spawn")).text  # It holds the server's pipes open.
    pending = asyncio.create_task(call(agent, "s.hang"))
    await until(lambda: "hang" in journal())
    died = await call(agent, "s.die")
    assert (died.outcome, (await pending).outcome) == ("unknown", "unknown")
    assert "exited with code 3" in died.text
    assert "ledger.c" in caplog.text and "ledger.c" not in died.text
    assert (await call(agent, "s.pay")).outcome == "ok"
    assert journal() == ["spawn", "hang", "die", "pay"]
    await until(lambda: not alive(helper))


async def test_the_model_cannot_repeat_a_call_whose_answer_was_lost(connect, journal):
    agent = connect({"s": journal.stdio()}, Call("s.die"), Call("s.die"))
    assert (await agent.run("Go", session="a")).status == "waiting"
    assert journal() == ["die"]


async def test_calls_after_an_idle_death_share_one_new_process(connect, journal):
    agent = connect({"s": journal.stdio()})
    first = (await call(agent, "s.whoami")).text
    os.kill(int(first), signal.SIGKILL)
    await until(lambda: not alive(first))
    await until(lambda: _answers(agent))
    later = await asyncio.gather(*(call(agent, "s.whoami") for _ in range(20)))
    assert len({it.text for it in later} - {first}) == 1


async def _answers(agent):
    return (await call(agent, "s.pay")).outcome == "ok"


@pytest.mark.parametrize("status", [404, 400])
async def test_an_expired_session_is_an_error_and_the_next_call_has_a_new_one(
    connect, site, journal, status
):
    agent = connect({"s": site.url})
    await names(agent)
    site.sessions.clear()
    site.unknown_session = status
    refused = await call(agent, "s.pay")
    assert (refused.outcome, journal()) == ("error", [])
    assert "did not run" in refused.text
    assert (await call(agent, "s.pay")).outcome == "ok"
    assert journal() == ["pay"]


def drop(request):
    request.transport.abort()
    return web.Response()


@pytest.mark.parametrize(
    "fault",
    [
        drop,
        lambda _: web.Response(status=504, text="Gateway Timeout"),
        lambda _: web.Response(status=202),
        lambda _: web.Response(text="<html>", content_type="text/html"),
        lambda _: web.Response(text='{"jsonrpc": ', content_type="application/json"),
        lambda _: web.Response(text=": hello\n\n", content_type="text/event-stream"),
    ],
)
async def test_a_lost_http_answer_is_an_unknown_outcome(connect, site, journal, fault):
    agent = connect({"s": site.url})
    site.fault = fault
    assert (await call(agent, "s.pay")).outcome == "unknown"
    assert (await call(agent, "s.whoami")).outcome == "ok"
    assert journal() == ["pay", "whoami"]


async def test_a_call_that_never_left_is_a_plain_error(connect, site, journal):
    agent = connect({"s": site.url})
    await call(agent, "s.whoami")
    await site.stop()
    for words in ("did not run this call", "Cannot connect to MCP server 's'"):
        unsent = await call(agent, "s.pay")
        assert unsent.outcome == "error" and words in unsent.text
    await site.start()
    assert (await call(agent, "s.pay")).outcome == "ok"
    assert journal() == ["whoami", "pay"]


async def test_a_servers_own_error_is_for_the_model(connect, entry):
    failed = await call(connect({"s": entry}), "s.fail", code=-32602, message="No such order")
    assert failed.outcome == "error" and "No such order" in failed.text


async def test_another_treadles_unknown_outcome_stays_unknown(connect, site):
    result = {"content": [], "isError": True, "_meta": {"treadle/outcome": "unknown"}}
    assert (await call(connect({"s": site.url}), "s.reply", **result)).outcome == "unknown"


async def test_a_malformed_result_is_an_unknown_outcome(connect, entry):
    agent = connect({"s": entry})
    assert (await call(agent, "s.reply", content="oops")).outcome == "unknown"
    assert (await call(agent, "s.fail", no="code")).outcome == "unknown"


async def test_half_an_emoji_does_not_lose_the_result(connect, journal):
    result = await call(connect({"s": journal.stdio()}), "s.raw", json=r'"cut \ud83d"')
    assert result.outcome == "ok" and result.text.startswith("cut ")


@pytest.mark.parametrize("sse", [None, True])
async def test_a_huge_message_is_taken_up_to_the_limit(connect, entry, journal, sse):
    agent = connect({"s": entry}, max_message_bytes=3_000_000)
    assert len((await call(agent, "s.flood", size=2_000_000, sse=sse)).full_text) == 2_000_000
    assert (await call(agent, "s.flood", size=4_000_000, sse=sse)).outcome == "unknown"
    assert (await call(agent, "s.pay")).outcome == "ok"
    assert journal() == ["flood", "flood", "pay"]


async def test_a_time_out_cancels_the_call_and_keeps_the_connection(connect, entry, journal):
    agent = connect({"s": entry}, facts={"s.hang": {"timeout": 0.5}})
    before = await call(agent, "s.whoami")
    assert (await call(agent, "s.hang")).outcome == "unknown"
    await until(lambda: "cancelled" in journal())
    assert (await call(agent, "s.whoami")).text == before.text


async def test_every_page_of_tools_is_read_and_their_order_is_stable(connect, entry):
    assert await names(connect({"s": entry})) == [f"s.{name}" for name in sorted(NAMES)]


async def test_an_empty_cursor_leads_to_a_page_in_the_newer_revision(connect, journal):
    assert await names(connect({"s": journal.stdio(modern=True)})) == ["s.first", "s.second"]


async def test_pages_that_never_end_are_refused(connect, journal):
    with pytest.raises(ConfigError, match="goes in a circle"):
        await names(connect({"s": journal.stdio(circle=True)}))


async def test_a_server_that_dies_of_the_newer_handshake_gets_the_older(connect, journal):
    assert (await call(connect({"s": journal.stdio(old=True)}), "s.pay")).outcome == "ok"


async def test_a_failed_start_names_each_server_and_its_cause(connect, journal):
    crash = "import os, sys; sys.exit('Bad key ' + os.environ['API_KEY'])"
    agent = connect(
        {
            "fine": journal.stdio(),
            "absent": "no-such-program --flag",
            "crash": {"command": sys.executable, "args": ["-c", crash], "env": {"API_KEY": TOKEN}},
        }
    )
    with pytest.raises(ConfigError) as caught:
        await agent.run("Hi")
    absent, crashed = str(caught.value).split("\n", 1)
    assert "'absent'" in absent and "no-such-program" in absent
    assert "'crash'" in crashed and "code 1" in crashed and "Bad key [hidden]" in crashed


async def test_a_silent_server_times_out(connect):
    silent = {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}
    with pytest.raises(ConfigError, match=r"'s'.*did not answer in 0.2 s"):
        await names(connect({"s": silent}, connect_timeout=0.2))


async def test_a_failed_start_is_tried_again_at_the_next_run(connect, site):
    agent = connect({"s": site.url})
    site.gate = lambda _: web.Response(status=401)
    with pytest.raises(ConfigError, match=r"'s': HTTP 401.*headers"):
        await agent.run("Hi")
    site.gate = None
    assert (await agent.run("Hi")).text == "Done."


async def test_tokens_reach_the_server_and_no_error_or_log(connect, site, caplog):
    caplog.set_level(logging.DEBUG)
    headers = {"Authorization": f"Bearer {TOKEN}"}
    agent = connect({"s": {"url": f"{site.url}?key=query-secret", "headers": headers}})
    await names(agent)
    assert site.requests[-1].headers["authorization"] == f"Bearer {TOKEN}"
    assert site.requests[-1].query["key"] == "query-secret"
    error = {"code": -32001, "message": f"{TOKEN} and query-secret have expired"}
    site.fault = lambda _: web.json_response(
        {"jsonrpc": "2.0", "id": 0, "error": error}, status=401
    )
    refused = await call(agent, "s.pay")
    await agent.aclose()
    assert refused.outcome == "error" and "[hidden] and [hidden] have expired" in refused.text
    assert "HTTP Request: POST" in caplog.text
    assert TOKEN not in caplog.text and "query-secret" not in caplog.text


async def test_a_redirect_to_another_origin_is_not_followed(connect, site, journal):
    other = Site(journal)
    await other.start()
    site.gate = lambda _: web.Response(status=307, headers={"location": other.url})
    with pytest.raises(ConfigError, match="not followed"):
        await names(connect({"s": {"url": site.url, "headers": {"X-Key": TOKEN}}}))
    await other.stop()
    assert other.requests == []


async def test_a_key_that_a_result_quotes_is_hidden_and_other_settings_are_not(connect, journal):
    env = {"API_KEY": TOKEN, "SITE_URL": "https://example.invalid/a", "DB_PASSWORD": "postgres"}
    agent, quoted = connect({"s": journal.stdio() | {"env": env}}), " ".join(env.values())
    content = [{"type": "text", "text": quoted}]
    result = await call(agent, "s.reply", content=content, structuredContent={"e": quoted, "n": 3})
    assert result.text.count("[hidden] https://example.invalid/a postgres") == 2
    assert TOKEN not in repr(result)
