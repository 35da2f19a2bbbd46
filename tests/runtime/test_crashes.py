"""Real processes that die, or are interrupted, at a chosen moment."""

import asyncio
import json
import signal
import sys
import textwrap

import pytest

from tests.support.server import Answer, Call
from tests.support.waiting import until
from treadle import NOT_DONE, open_store

APP = """
import asyncio, os, resource, signal, sys, time
from treadle import Agent, Context, Model, StoreError, tool

def refund(order: str, context: Context, cents: int = 100) -> str:
    print(order, context.idempotency_key, flush=True)
    if order == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60 if order == "slow" else 0)
    return f"refunded {order}"

agent = Agent(Model("m", base_url=sys.argv[1]), tools=[refund], store=sys.argv[2])
"""
RUN = 'agent.run_sync("Go", session="s")'


def refunds(*orders):
    return [Call("refund", {"order": order}) for order in orders]


@pytest.fixture(params=["sessions.db", "sessions/"])
def store(request, tmp_path):
    return f"{tmp_path}/{request.param}"


@pytest.fixture
async def start(server, store):
    processes = []

    async def start(*script, code=RUN):
        server.script.extend(script)
        command = [sys.executable, "-c", APP + textwrap.dedent(code), server.url, store]
        processes.append(await asyncio.create_subprocess_exec(*command, stdout=-1))
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@pytest.fixture
async def crashed_key(start):
    """A session that was killed in the second of three refunds, and that call's key."""
    process = await start(refunds("first", "fatal", "last"))
    output, _ = await process.communicate()
    assert process.returncode == -signal.SIGKILL
    return output.split()[-1].decode()


async def test_resume_keeps_what_finished_and_runs_only_what_never_started(
    make_agent, server, bank, store, crashed_key
):
    session = make_agent(refunds("fatal"), tools=[bank.refund()], store=store).session("s")
    result = await session.resume()
    assert [call.outcome for call in result.calls] == ["ok", "unknown", "ok"]
    assert "unknown" in server.requests[-1].results[1]
    assert (result.status, bank.refunds) == ("waiting", ["last"])


async def test_a_new_message_repairs_the_session_and_runs_no_old_call(
    make_agent, server, bank, store, crashed_key
):
    agent = make_agent(tools=[bank.refund(idempotent=True)], store=store)
    assert (await agent.run("Hello?", session="s")).text == "Done."
    seen = server.requests[-1]
    assert (seen.user_texts, seen.results[0], bank.refunds) == (
        ["Go", "Hello?"],
        "refunded first",
        [],
    )
    assert "not run" in seen.results[2]


@pytest.mark.parametrize(
    "facts", [{"idempotent": True}, {"read_only": True}, {"reconcile": lambda: NOT_DONE}]
)
async def test_a_call_that_is_safe_to_repeat_runs_again_with_its_key(
    make_agent, bank, store, crashed_key, facts
):
    await make_agent(tools=[bank.refund(**facts)], store=store).session("s").resume()
    if "read_only" in facts:  # Both calls run side by side.
        assert sorted(bank.refunds) == ["fatal", "last"] and crashed_key in bank.keys
    else:
        assert (bank.refunds, bank.keys[0]) == (["fatal", "last"], crashed_key)


async def test_reconcile_supplies_the_result(make_agent, server, bank, store, crashed_key):
    tools = [bank.refund(reconcile=lambda context: f"found {context.idempotency_key}")]
    await make_agent(tools=tools, store=store).session("s").resume()
    assert (server.requests[-1].results[1], bank.refunds) == (f"found {crashed_key}", ["last"])


async def test_an_operator_supplies_the_result(make_agent, server, bank, store, crashed_key):
    session = make_agent(tools=[bank.refund()], store=store).session("s")
    await session.resolve(crashed_key, "It went through.")
    await session.resume()
    assert (server.requests[-1].results[1], bank.refunds) == ("It went through.", ["last"])


async def test_a_sender_takes_over_when_the_writer_dies(make_agent, server, bank, store, start):
    process = await start(refunds("slow"))
    await process.stdout.readline()
    session = make_agent(tools=[bank.refund()], store=store).session("s")
    await session.send("Still there?")
    process.kill()
    assert (await session.wait()).text == "Done."
    assert (server.requests[-1].last, bank.refunds) == ("Still there?", [])


async def test_a_cancel_reaches_another_process(make_agent, server, store, start):
    process = await start(Answer("Endless", fault="hang"), code=f"print({RUN}.status)")
    await until(lambda: server.requests)
    await make_agent(store=store).session("s").cancel()
    assert (await process.communicate())[0] == b"cancelled\n"


@pytest.mark.parametrize("code", [RUN, 'asyncio.run(agent.run("Go", session="s"))'])
async def test_ctrl_c_keeps_the_turn(make_agent, store, start, code):
    process = await start(refunds("slow", "last"), code=code)
    await process.stdout.readline()
    await asyncio.sleep(0.3)  # Python can miss a signal that comes while a thread is starting.
    process.send_signal(signal.SIGINT)
    await process.wait()
    result = await make_agent(store=store).session("s").wait()
    assert (result.status, [call.outcome for call in result.calls]) == (
        "cancelled",
        ["unknown", "not_run"],
    )


async def test_no_tool_starts_when_the_disk_is_full(make_agent, bank, store, start):
    code = f"""
    def fill_disk(principal, tool, arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
        return True

    agent.load(lambda host: host.policy(fill_disk))
    try:
        {RUN}
    except StoreError as error:
        print(len(error.result.steps), error)
    """
    output, _ = await (await start(refunds("first"), code=code)).communicate()
    assert output.startswith(b"1 ")
    assert store.rstrip("/").encode() in output
    await make_agent(tools=[bank.refund()], store=store).session("s").resume()
    assert bank.refunds == ["first"]


async def test_a_script_that_closes_nothing_exits_in_silence(server, store):
    code = APP + 'for _ in "ab": asyncio.run(agent.run("Go", session="s"))\n' + RUN
    command = [sys.executable, "-W", "always", "-c", code, server.url, store]
    process = await asyncio.create_subprocess_exec(*command, stderr=-1)
    assert (await process.communicate())[1] == b""


async def test_a_crashed_call_is_unsettled_and_runs_once_it_is_known_undone(
    make_agent, bank, store, crashed_key
):
    agent = make_agent(tools=[bank.refund()], store=store)
    [call] = await agent.unsettled()
    assert (call.call_id, call.arguments["order"]) == (crashed_key, "fatal")
    await agent.session("s").resolve(call.call_id, NOT_DONE)
    assert await agent.unsettled() == []
    await agent.session("s").resume()
    assert bank.refunds == ["fatal", "last"]


async def test_a_call_that_is_killed_is_in_the_audit_trail(start, tmp_path):
    trail = tmp_path / "audit.jsonl"
    code = f"from treadle.plugins import Audit\nagent.load(Audit({str(trail)!r}))\n{RUN}"
    await (await start(refunds("fatal"), code=code)).wait()
    [record] = map(json.loads, trail.read_text().splitlines())
    assert (record["outcome"], record["arguments"]["order"]) == ("started", "fatal")


async def test_not_done_is_not_believed_while_a_writer_with_a_lease_may_live(
    make_agent, bank, store, crashed_key
):
    leased = open_store(store)
    leased.claims_expire = True
    agent = make_agent(tools=[bank.refund(reconcile=lambda: NOT_DONE)], store=leased)
    assert (await agent.session("s").resume()).calls[1].outcome == "unknown"
    assert bank.refunds == ["last"]
    await leased.aclose()
