import asyncio
import gc
import json
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.plugins.mcp.peers import alive, call, names
from tests.support.server import Call, Server
from tests.support.waiting import until
from treadle import Agent, ConfigError
from treadle.plugins import MCP

pytestmark = pytest.mark.needs("ps")

NEVER_CLOSES = """
import asyncio, json, os, sys
from treadle import Agent, Model
from treadle.plugins import MCP

agent = Agent(Model("unused", base_url=sys.argv[2]), plugins=[MCP(json.loads(sys.argv[1]))])
assert "mcp" not in sys.modules
for name in ("s.whoami", "s.spawn"):
    print(asyncio.run(agent.call(name)).calls[0].text, flush=True)
"""


async def script(servers, model, ending=""):
    command = [sys.executable, "-W", "error", "-c", NEVER_CLOSES + ending]
    command += [json.dumps(servers), model.url]
    return await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=50
    )


async def test_opened_in_one_task_and_closed_in_another(connect, journal, site):
    agent = connect({"s": journal.stdio(), "web": site.url})
    pid = (await asyncio.create_task(call(agent, "s.whoami"))).text
    assert alive(pid) and site.sessions
    await asyncio.create_task(agent.aclose())
    assert not alive(pid) and not site.sessions


def test_one_connection_serves_every_loop_and_thread(journal):
    def answer(seen):
        return seen.last if seen.results else Call("s.whoami")

    with Server(default=answer) as model, ThreadPoolExecutor(4) as pool:
        agent = Agent(model.model(), plugins=[MCP({"s": journal.stdio()})])
        results = list(pool.map(lambda _: asyncio.run(agent.run("Who?")), range(8)))
        results += [agent.run_sync("Who?"), agent.run_sync("Who?")]
        asyncio.run(agent.aclose())
    (pid,) = {result.text for result in results}
    assert pid.isdigit() and not alive(pid)


async def test_a_script_that_never_closes_leaves_no_warning_and_no_process(journal, site, model):
    done = await script({"s": journal.stdio(stubborn=True), "web": site.url}, model)
    assert (done.returncode, done.stderr, site.sessions) == (0, "", set())
    server, helper = done.stdout.split()
    await until(lambda: not alive(server) and not alive(helper))


async def test_no_server_outlives_a_host_that_is_killed(journal, model):
    done = await script({"s": journal.stdio(stubborn=True)}, model, "os.kill(os.getpid(), 9)")
    server, helper = done.stdout.split()
    assert done.returncode == -9
    await until(lambda: not alive(server) and not alive(helper))


async def test_a_server_that_is_gone_by_the_close_causes_no_warning(connect, site, caplog):
    agent = connect({"s": site.url})
    await names(agent)
    await site.stop()
    await agent.aclose()
    await site.start()
    assert caplog.text == ""


async def test_a_fork_starts_its_own_server_and_spares_its_parents(journal, model):
    ending = """
import warnings
warnings.simplefilter("ignore")
if forked := os.fork():
    os.waitpid(forked, 0)
print(asyncio.run(agent.call("s.whoami")).calls[0].text, flush=True)
"""
    before, _, forks, after = (await script({"s": journal.stdio()}, model, ending)).stdout.split()
    assert before == after != forks and not alive(forks)


async def test_an_agent_that_is_dropped_stops_its_server(journal, model):
    agent = Agent(model.model(), plugins=[MCP({"s": journal.stdio()})])
    pid = (await call(agent, "s.whoami")).text
    del agent

    def collected():
        gc.collect()
        return not alive(pid)

    await until(collected)


async def test_agents_that_share_a_plugin_close_apart(journal, model):
    plugin = MCP({"s": journal.stdio()})
    async with Agent(model.model(), plugins=[plugin]) as one:
        async with Agent(model.model(), plugins=[plugin]) as other:
            pid = (await call(other, "s.whoami")).text
            await other.unload(plugin)
            assert await names(other) == [] and not alive(pid)
        assert (await call(one, "s.pay")).outcome == "ok"


@pytest.mark.parametrize("unknown_session", [400, 404])
async def test_a_check_tells_what_is_down_and_connects_again(journal, site, model, unknown_session):
    site.unknown_session = unknown_session
    await site.stop()
    servers = MCP({"s": journal.stdio(), "web": site.url}, optional=True)
    async with Agent(model.model(), plugins=[servers]) as agent:
        pid = (await call(agent, "s.whoami")).text
        assert list(await servers.check()) == ["web"]
        await site.start()
        assert await servers.check() == {} and "web.pay" in await names(agent)
        await site.stop()
        assert list(await servers.check()) == ["web"]
        site.sessions.clear()
        await site.start()
        assert await servers.check() == {} and site.sessions
        assert (await call(agent, "s.whoami")).text == pid
    with pytest.raises(ConfigError, match="No open agent"):
        await servers.check()


async def test_a_private_authority_and_a_client_certificate(connect, site):
    authority, theirs = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ours, theirs.verify_mode = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.CERT_REQUIRED
    for context in (theirs, ours):
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.configure_trust(context)
    await site.stop()
    await site.start(theirs)
    with pytest.raises(ConfigError, match=r"(?i)certificate"):
        await names(connect({"s": site.url}))
    assert (await call(connect({"s": site.url}, tls={"s": ours}), "s.pay")).outcome == "ok"
