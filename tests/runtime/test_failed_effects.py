"""A tool's own request that may have arrived is not made again unasked."""

import asyncio
import urllib.request

import aiohttp
import httpx
import pytest

from tests.support.server import Call
from treadle import Context, ToolError, tool

PAY = Call("pay", {})


async def with_aiohttp(url):
    async with aiohttp.request("POST", url, timeout=aiohttp.ClientTimeout(sock_read=0.3)) as answer:
        await answer.read()


async def with_httpx(url):
    async with httpx.AsyncClient(timeout=httpx.Timeout(30, read=0.3), trust_env=False) as client:
        await client.post(url)


async def with_urllib(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post():
        with opener.open(url, b"", timeout=0.3) as answer:
            answer.read()

    await asyncio.to_thread(post)


async def in_a_wrapped_task_group(url):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(with_aiohttp(url))
    except Exception as error:
        raise RuntimeError("The bank's library has errors of its own.") from error


every_client = pytest.mark.parametrize(
    "post", [with_aiohttp, with_httpx, with_urllib, in_a_wrapped_task_group]
)


async def outcomes(make_agent, body, **facts):
    async def pay() -> None:
        await body()

    result = await make_agent(PAY, PAY, tools=[tool(pay, **facts)]).run("Go")
    return [call.outcome for call in result.calls]


@every_client
@pytest.mark.parametrize("fault", ["silence", "hang up", "half an answer"])
async def test_a_payment_whose_answer_is_lost_is_made_once(make_agent, post, fault):
    payments = []

    async def bank(reader, writer):
        payments.append(await reader.readuntil(b"\r\n\r\n"))
        if fault == "silence":
            await reader.read()
        elif fault == "half an answer":
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nPa")
        writer.close()

    async with await asyncio.start_server(bank, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/pay"
        assert await outcomes(make_agent, lambda: post(url)) == ["unknown", "denied"]
    assert len(payments) == 1


@pytest.mark.parametrize("answer", [b"502 Bad Gateway", b"504 Gateway Timeout", b"200 OK"])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_bad_answer_after_a_payment_does_not_pay_twice(make_agent, answer, idempotent):
    keys = []

    async def bank(reader, writer):
        keys.append((await reader.readuntil(b"\r\n\r\n")).split()[1])
        writer.write(b"HTTP/1.1 %b\r\nContent-Length: 6\r\n\r\n<html>" % answer)
        writer.close()

    def pay(payee: str, cents: int, context: Context) -> dict:
        sent = httpx.post(f"{url}/{context.idempotency_key}", trust_env=False)
        return sent.raise_for_status().json()

    script = [Call("pay", {"payee": "ann", "cents": cents}) for cents in (70, 70, 71)]
    async with await asyncio.start_server(bank, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        result = await make_agent(*script, tools=[tool(pay, idempotent=idempotent)]).run("Go")
    first_two = ["interrupted"] * 2 if idempotent else ["unknown", "denied"]
    assert [call.outcome for call in result.calls] == [*first_two, "denied"]
    assert (len(keys), len(set(keys))) == (1 + idempotent, 1)


async def test_a_read_only_tool_has_just_failed(make_agent):
    async def slow():
        raise TimeoutError

    assert await outcomes(make_agent, slow, read_only=True) == ["error", "error"]


def divide(a: int, b: int) -> float:
    return a / b


@pytest.mark.parametrize("facts", [{}, {"reconcile": lambda: None}])
async def test_a_plain_mistake_holds_back_only_the_identical_call(make_agent, server, facts):
    script = [Call("divide", {"a": 1, "b": b}) for b in (0, 2, 0)]
    agent = make_agent(*script, tools=[tool(divide, **facts)])
    result = await agent.run("Go", session="s")
    assert ([call.outcome for call in result.calls], result.status) == (
        ["unknown", "ok"],
        "waiting",
    )
    assert "ZeroDivisionError" in server.requests[1].last
    assert len(await agent.unsettled()) == len(facts)


async def test_a_built_in_error_that_wraps_a_lost_answer_is_no_mistake(make_agent):
    def pay(payee: str, cents: int) -> None:
        try:
            raise ConnectionResetError
        except OSError:
            raise RuntimeError("The bank failed.") from None

    script = [Call("pay", {"payee": "ann", "cents": cents}) for cents in (1, 2)]
    result = await make_agent(*script, tools=[pay]).run("Go")
    assert [call.outcome for call in result.calls] == ["unknown", "denied"]


async def test_a_tool_that_explains_its_time_out_is_believed(make_agent):
    async def busy():
        raise ToolError("The till is locked, so nothing was paid.") from TimeoutError()

    assert await outcomes(make_agent, busy) == ["error", "error"]


class ConnectionTimeout(Exception):
    """As Elasticsearch's client names a time-out in reading."""


@pytest.mark.parametrize("kind", [ConnectionTimeout, asyncio.CancelledError])
async def test_a_wait_that_was_broken_off_leaves_the_outcome_unknown(make_agent, kind):
    async def wait():
        raise kind

    assert await outcomes(make_agent, wait) == ["unknown", "denied"]
