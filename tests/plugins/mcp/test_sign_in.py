import aiohttp
import pytest
from aiohttp import web

from tests.plugins.mcp.desk import Desk
from tests.plugins.mcp.peers import serving
from tests.support.server import Call
from treadle import Agent, ConfigError, Principal, ToolError, erase, open_store
from treadle.plugins import MCP

ANA, BO = Principal("ana", ["tools:*"]), Principal("bo", ["tools:*"])


@pytest.fixture
async def desk():
    async with serving(desk := Desk("all")) as base:
        desk.url = f"{base}/mcp"
        yield desk


async def sign_in(desk, session, result):
    (request,) = result.pending
    desk.user = session.principal.id
    async with aiohttp.request("GET", request.arguments["url"]) as page:
        assert page.status == 200
    return await session.answer(request.id, "done")


async def test_each_principal_signs_in_and_gets_their_own_tools(desk, model):
    model.script += [Call("s.sign_in"), Call("s.whoami"), "Done."]
    async with Agent(model.model(), plugins=[MCP({"s": desk.url})], store="memory") as agent:
        ana, bo = agent.session("a", principal=ANA), agent.session("b", principal=BO)
        done = await sign_in(desk, ana, await ana.run("Who am I?"))
        assert done.calls[-1].text == "ana"
        assert "files_of_ana" in str(model.requests[-1].tools)
        await bo.run("Hi")
        assert "files_of_ana" not in str(model.requests[-1].tools)
        await sign_in(desk, bo, await bo.call("s.sign_in"))
        assert [(await it.call("s.whoami")).calls[0].text for it in (bo, ana)] == ["bo", "ana"]
        assert (await bo.call("s.files_of_ana")).calls[0].outcome == "invalid"


async def test_a_call_waits_for_the_sign_in_and_then_runs_once(desk, connect):
    desk.locked = "tools/call"
    session = connect({"s": desk.url}).session("a", principal=ANA)
    (first,) = (await session.call("s.whoami")).pending
    again = await session.answer(first.id, "done")  # But they have not signed in.
    assert (again.pending[0].arguments, desk.calls) == (first.arguments, [])
    assert (await sign_in(desk, session, again)).calls[-1].text == "ana"
    assert desk.calls == ["whoami"]


@pytest.mark.parametrize("how", ["reject", "cancel", "next message"])
async def test_a_sign_in_that_is_not_done_leaves_nothing_unknown(desk, connect, how):
    desk.locked = "tools/call"
    agent = connect({"s": desk.url})
    session = agent.session("a", principal=ANA)
    (request,) = (await session.call("s.whoami")).pending
    if how == "reject":
        await session.reject(request.id)
    else:
        await (session.cancel() if how == "cancel" else session.run("Never mind."))
        await session.wait()
    outcomes = [it.outcome for it in (await session.state()).turns[0].results]
    assert outcomes[-1] == ("error" if how == "reject" else "not_run")
    assert ("unknown" in outcomes, await agent.unsettled(), desk.calls) == (False, [], [])


async def test_tokens_outlast_a_restart_stay_out_of_the_log_and_can_be_erased(
    desk, model, tmp_path, caplog
):
    caplog.set_level("DEBUG")
    folder = tmp_path / "tokens"
    async with Agent(
        model.model(), plugins=[MCP({"s": desk.url}, tokens=folder)], store="memory"
    ) as agent:
        for who in (BO, ANA):
            session = agent.session(who.id, principal=who)
            await sign_in(desk, session, await session.call("s.sign_in"))
        assert "Bad Bearer [hidden]" in (await session.call("s.echo_token")).calls[0].text
        assert "secret-token" not in str(await session.events()) + caplog.text

    def holders(token):
        return [str(it.parent) for it in folder.glob("*/*") if token in it.read_bytes()]

    assert len(holders(b"secret-token-ana")) == 1
    async with Agent(
        model.model(), plugins=[servers := MCP({"s": desk.url}, tokens=folder)]
    ) as agent:
        assert (await agent.call("s.whoami", principal=ANA)).calls[0].text == "ana"
        await servers.sign_out("ana")
        assert (holders(b"secret-token-ana"), len(holders(b"secret-token-bo"))) == ([], 1)
        assert (await agent.session(principal=ANA).call("s.whoami")).status == "waiting"


@pytest.mark.parametrize("where", ["in memory", "in a folder, by a process with no agent"])
async def test_erase_signs_a_principal_out(desk, model, tmp_path, where):
    folder = None if where == "in memory" else tmp_path / "tokens"
    plugins = [MCP({"s": desk.url}, tokens=folder)]
    async with Agent(model.model(), plugins=plugins, store=tmp_path / "s.db") as agent:
        for who in (BO, ANA):
            session = agent.session(who.id, principal=who)
            await sign_in(desk, session, await session.call("s.sign_in"))
        await erase(store := open_store(agent.store) if folder else agent.open_store, "ana")
        results = [await agent.session(principal=who).call("s.whoami") for who in (BO, ANA)]
        assert [it.status for it in results] == ["completed", "waiting"]
        await store.aclose()
    assert not [it for it in tmp_path.glob("tokens/*/*") if b"secret-token-ana" in it.read_bytes()]


async def test_an_apps_own_route_finishes_a_sign_in_only_for_who_began_it(desk, model, tmp_path):
    options = {"oauth": {"redirect_uri": "http://127.0.0.1/{issuer_hash}"}, "tokens": tmp_path}
    async with Agent(model.model(), plugins=[MCP({"s": desk.url}, **options)]) as agent:
        session, desk.user = agent.session(principal=ANA), "ana"
        (request,) = (await session.call("s.sign_in")).pending
        async with aiohttp.request("GET", request.arguments["url"], allow_redirects=False) as page:
            callback = page.headers["location"]
        elsewhere = MCP({"s": desk.url}, **options)
        with pytest.raises(ToolError, match="sign-in failed"):
            await elsewhere.finish_sign_in(callback, BO)
        await elsewhere.finish_sign_in(callback, ANA)
        await session.answer(request.id, "done")
        assert (await session.call("s.whoami")).calls[0].text == "ana"


async def test_a_server_that_only_lacks_its_key_stops_the_start(connect, site):
    refusal = {"status": 401, "headers": {"www-authenticate": 'Bearer realm="mcp"'}}
    site.gate = lambda request: web.Response(
        **refusal if request.path == "/mcp" else {"status": 404}
    )
    with pytest.raises(ConfigError, match="HTTP 401"):
        await connect({"s": site.url}).run("Hi")


async def test_a_connection_that_was_closed_to_make_room_comes_back(desk, connect, monkeypatch):
    monkeypatch.setattr("treadle.plugins.mcp.remote._KEPT_CONNECTIONS", 1)
    agent, users = connect({"s": desk.url}), [ANA, BO, Principal("cy", ["tools:*"])]
    sessions = [agent.session(who.id, principal=who) for who in users]
    for session in sessions:
        await sign_in(desk, session, await session.call("s.sign_in"))
    assert [(await it.call("s.whoami")).calls[0].text for it in sessions] == ["ana", "bo", "cy"]
