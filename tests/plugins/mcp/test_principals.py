"""What a server holds for one principal, no other sees."""

import asyncio

import pytest
from mcp.server.mcpserver import MCPServer

from tests.plugins.mcp.peers import alive, serving
from tests.support.server import Call
from tests.support.waiting import until
from treadle import Principal, erase

pytestmark = pytest.mark.needs("ps")


def user(id, **claims):
    return Principal(id, ["tools:*"], claims)


async def pid(agent, principal):
    return int((await agent.call("s.whoami", principal=principal)).calls[0].text)


@pytest.mark.parametrize("shared", [False, True, ["s"]])
async def test_each_principal_has_a_process_unless_it_is_shared(connect, journal, shared):
    agent = connect({"s": journal.stdio()}, shared=shared)
    people = [None, user("me", **{"treadle/operator": True}), user("ann"), user("bo"), user("ann")]
    nobody, operator, ann, bo, again = [await pid(agent, it) for it in people]
    assert (nobody, ann) == (operator, again)
    assert len({nobody, ann, bo}) == (1 if shared else 3)
    await erase(agent.open_store, "ann")
    assert (alive(ann), alive(bo)) == (bool(shared), True)
    await agent.aclose()
    assert not alive(bo)


async def test_each_principal_has_a_session_and_the_tools_that_it_gains(connect, site, model):
    agent = connect({"s": site.url}, Call("s.grow"), Call("s.added"))
    result = await agent.run("Grow", principal=user("ann"))
    assert [it.outcome for it in result.calls] == ["ok", "ok"]
    await agent.run("Hello", principal=user("bo"))
    assert len(model.requests[-1].tools) == len(model.requests[0].tools)
    assert len(site.sessions) == 2  # Bo has called nothing.
    await pid(agent, user("bo"))
    assert len(site.sessions) == 3


async def test_a_server_with_no_session_has_one_connection(connect):
    server, listings = MCPServer("s"), []
    server.tool(name="whoami")(lambda: 1)
    app = server.streamable_http_app()

    async def counted(scope, receive, send):
        listings.extend(it for it in scope.get("headers", ()) if it[1] == b"tools/list")
        await app(scope, receive, send)

    async with serving(counted) as url, connect({"s": f"{url}/mcp"}) as agent:
        for id in "abcdef":
            await pid(agent, user(id))
        assert 1 <= len(listings) <= 2  # It lists again once it listens for changes.


async def test_past_the_limit_idle_processes_end_and_no_call_fails(connect, journal):
    agent = connect({"s": journal.stdio()}, max_processes=2)
    burst = await asyncio.gather(*(pid(agent, user(id)) for id in "abcd"))
    assert len(set(burst)) == 4
    kept = [await pid(agent, user("a")), await pid(agent, user("e"))]
    await until(lambda: not any(map(alive, {*burst} - {*kept})))
    assert all(map(alive, kept))
