import json

import pytest

from treadle import (
    Agent,
    ConfigError,
    ModelError,
    Pricing,
    Principal,
    Reply,
    ScriptedModel,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from treadle.agent.agent import MCP_PREFIX
from treadle.web import create_app

JSON = {"content-type": "application/json"}


def ag_ui(content):
    return {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "m", "role": "user", "content": content}],
    }


@pytest.mark.parametrize(
    ("store", "options", "remedy"),
    [
        ("memory", {}, "authenticate="),
        ("memory", {"anonymous": True, "authenticate": print}, "either"),
        ("memory", {"anonymous": True, "origins": ["*"]}, "Name each"),
        ("memory", {"anonymous": True, "hosts": "chat.test"}, "takes a list"),
        (None, {"anonymous": True}, "store="),
    ],
)
def test_an_unsafe_set_up_is_refused(model, store, options, remedy):
    with pytest.raises(ConfigError, match=remedy):
        create_app(Agent(model, store=store), **options)


async def test_nobody_gets_a_401_and_strangers_a_404(serve, model):
    site = await serve(can_inspect=lambda user: True, actions={"x": lambda *_: 1})
    other = await serve({"name": "another agent"}, can_inspect=lambda user: True)
    model.reply("Private.")
    session = await site.alice.start()
    await site.alice.settled(session)
    requests = [
        *(("GET", path) for path in ("/events", "/messages", "/steps", "/steps/1")),
        *(("POST", path) for path in ("/messages", "/stop", "/resume", "/fork", "/actions/x")),
        ("DELETE", ""),
    ]
    for user, status in ((site.nobody, 401), (site.bob, 404), (other.alice, 404)):
        for method, path in requests:
            response = await user.request(method, f"/sessions/{session}{path}", json={})
            assert response.status_code == status, path
    assert (await site.bob.get("/sessions")).json() == []


async def test_a_client_cannot_choose_a_sessions_id(serve):
    site = await serve()
    assert (await site.alice.post("/sessions/mine/messages", json={"text": "a"})).status_code == 404
    assert await site.alice.start(id="same") != await site.bob.start(id="same")


async def test_the_session_of_an_mcp_call_is_no_chat(serve):
    site, id = await serve(), f"{MCP_PREFIX}1"
    alice = Principal("alice", ["tools:*"])
    await site.agent.call("add", {"a": 1, "b": 2}, session=id, principal=alice)
    assert (await site.alice.delete(f"/sessions/{id}")).status_code == 404


async def test_another_website_cannot_post(serve, model):
    site = await serve(hosts=["127.0.0.1", "*.shop.test"], origins=["https://app.test"])

    async def post(**headers):
        headers = JSON | {name.replace("_", "-"): value for name, value in headers.items()}
        return await site.alice.post("/sessions", content='{"text": "a"}', headers=headers)

    assert (await post(host="elsewhere.test")).status_code == 421
    assert (await post(origin="http://elsewhere.test")).status_code == 403
    assert (await post(origin="null")).status_code == 403
    assert (await post(content_type="text/plain")).status_code == 415
    assert await site.agent.sessions() == []
    assert (await post(host="EU.shop.test:443", origin="https://eu.shop.test:443")).is_success
    allowed = await post(origin="https://app.test", content_type="Application/JSON; charset=utf-8")
    assert allowed.is_success
    assert allowed.headers["access-control-allow-origin"] == "https://app.test"


async def test_by_default_nobody_approves_or_inspects(serve, model, refunds):
    alice = (await serve(can_approve=None)).alice
    model.reply(ToolCall("1", "refund", {"cents": 5}))
    session = await alice.start()
    request = (await alice.settled(session, "waiting")).pending[0]
    path = f"/sessions/{session}/approvals/{request['id']}"
    assert (await alice.post(path, json={"approved": True})).status_code == 403
    assert (await alice.get(f"/sessions/{session}/steps")).status_code == 403
    assert (request["can_approve"], (await alice.get("/approvals")).json()) == (False, [])
    assert (await alice.post(path, json={"approved": False, "reason": "Never mind."})).is_success
    model.reply("Fine.")
    assert "Never mind." in (await alice.settled(session)).texts[1] and not refunds


async def test_an_approver_sees_the_request_and_nothing_else(serve, model, refunds):
    def authenticate(request):
        name = request.headers["authorization"].split()[1]
        return Principal(name, ["tools:*"] if name == "alice" else [])

    site = await serve(authenticate=authenticate, can_approve=lambda user, _: user.id == "bob")
    model.reply(ToolCall("1", "refund", {"cents": 5, "note": "confidential"}))
    model.reply("A confidential answer.")
    session = await site.alice.start("A confidential question")
    await site.alice.settled(session, "waiting")
    listed = await site.bob.get("/approvals")
    path = f"/sessions/{session}/approvals"
    assert (await site.bob.post(f"{path}/made-up", json={"approved": True})).status_code == 409
    decided = await site.bob.post(f"{path}/{listed.json()[0]['id']}", json={"approved": True})
    await site.alice.settled(session)
    assert refunds == [5] and "confidential" not in listed.text + decided.text
    assert (await site.bob.get(f"/sessions/{session}/events")).status_code == 404
    assert "bob" in [getattr(e, "by", "") for e in await site.agent.session(session).events()]


@pytest.mark.parametrize("protocol", ["own", "ag-ui"])
async def test_a_stream_ends_when_its_user_is_signed_out(serve, monkeypatch, protocol):
    monkeypatch.setattr("treadle.web.access._RECHECK_SECONDS", 1)
    users = [Principal("alice")]
    site = await serve(authenticate=lambda request: users[-1])
    request = ("GET", f"/sessions/{await site.alice.start()}/events")
    if protocol == "ag-ui":
        request = ("POST", "/ag-ui")
    async with site.alice.stream(*request, json=ag_ui("Hello")) as response:
        users.append(None)
        await response.aread()  # The model never answers, so nothing else would end it.
    assert response.status_code == 200
    assert ("RUN_ERROR" in response.text) == (protocol == "ag-ui")


@pytest.mark.parametrize("inspects", [True, False])
async def test_only_an_inspector_reads_what_a_provider_said(serve, model, inspects):
    site = await serve(can_inspect=lambda user: inspects)
    model.say(*[ModelError("The key sk-abc has no credit.")] * 2)
    view = await site.alice.settled(await site.alice.start(), "error")
    told = await site.alice.post("/ag-ui", json=ag_ui("Hello"))
    assert "RUN_ERROR" in told.text
    assert ("sk-abc" in view.received) == ("sk-abc" in told.text) == inspects


@pytest.mark.parametrize("inspects", [True, False])
async def test_only_an_inspector_is_sent_the_cost(serve, model, inspects):
    site = await serve(can_inspect=lambda user: inspects)
    model.reply("Hi.", Reply(usage=Usage(output_tokens=1000), pricing=Pricing(input=0, output=250)))
    view = await site.alice.settled(await site.alice.start())
    assert (view.usage["output_tokens"], view.usage["cost"]) == (1000, 0.25 if inspects else None)


async def test_an_action_tells_its_user_of_any_kind_of_tool_error(serve):
    class SoldOut(ToolError): ...

    def order(session, input):
        raise SoldOut("None are left.")

    site = await serve(actions={"order": order})
    refused = await site.alice.post(f"/sessions/{await site.alice.start()}/actions/order", json={})
    assert (refused.status_code, refused.json()) == (422, {"error": "None are left."})


async def test_a_sub_agents_session_shows_nothing_that_is_redacted(serve, model, tools):
    @tool(name="refund")
    def namesake() -> None:
        """Has no secrets."""

    script = [ToolCall("1", "refund", {"cents": ["private"], "note": "private"}), "No."]
    clerk = Agent(ScriptedModel(*script), name="clerk", tools=tools).as_tool(redact=["task"])
    site = await serve({"tools": [clerk, namesake]})
    model.reply(ToolCall("1", "clerk", {"task": "A private task"}))
    model.reply("Done.")
    call = (await site.alice.settled(await site.alice.start())).messages[1]
    path = f"/sessions/sub-{call['id']}/messages"
    inner, reply = (await site.alice.get(path)).json()["messages"]
    assert (inner["arguments"]["note"], reply["text"]) == ("[redacted]", "No.")
    assert "private" not in inner["result"] and (await site.bob.get(path)).status_code == 404


@pytest.mark.parametrize("depth", [100, 300, 600, 900])
async def test_a_deeply_nested_answer_is_no_server_error(serve, model, depth):
    site = await serve()
    model.reply(ToolCall("1", "locate", {}))
    session = await site.alice.start()
    id = (await site.alice.settled(session, "waiting")).pending[0]["id"]
    body = b'{"result": %b}' % (b"[" * depth + b"]" * depth)
    response = await site.alice.post(
        f"/sessions/{session}/answers/{id}", content=body, headers=JSON
    )
    assert response.status_code < 500


async def test_a_bad_body_gets_a_4xx_that_names_the_cause(serve, model):
    site = await serve(max_body=300_000)
    session = await site.alice.start()
    deep = b"[" * 100_000 + b"]" * 100_000
    files = [{"type": "document", "source": {"value": "YQ==", "mimeType": "text/plain"}}] * 21

    async def endless():
        for _ in range(31):
            yield b" " * 10_000

    for path, body, status, cause in [
        ("/sessions", b'{"text": ', 400, "not valid JSON"),
        ("/sessions", b'{"text": "\xff"}', 400, "UTF-8"),
        ("/sessions", rb'{"text": "\ud800 and more"}', 400, "surrogate"),
        ("/sessions", b"[]", 422, "object"),
        ("/sessions", b'{"text": 3}', 422, "$.text"),
        ("/sessions", b'{"text": " "}', 422, "empty"),
        ("/sessions", b'{"text": "a", "history": []}', 422, "history"),
        ("/sessions", rb'{"text": "a", "id": "\u0000"}', 422, "$.id"),
        ("/sessions", b'{"attachments": [{"data": "!", "media_type": "a/b"}]}', 422, "base64"),
        ("/sessions", b" " * 300_001, 413, "300,000"),
        ("/sessions", endless(), 413, "300,000"),
        (f"/sessions/{session}/answers/x", b'{"result": %b}' % deep, 400, "nests too deeply"),
        (f"/sessions/{session}/approvals/x", b'{"approved": "no"}', 422, "bool"),
        (f"/sessions/{session}/actions/x", b"{}", 422, "Unknown action"),
        ("/sessions/%00/stop", b"{}", 404, "no such session"),
        ("/ag-ui", b"{}", 422, "threadId"),
        ("/ag-ui", b'{"threadId": "t", "runId": "r", "messages": []}', 409, "user message"),
        ("/ag-ui", json.dumps(ag_ui(files)), 422, "20 files"),
        ("/ag-ui", json.dumps(ag_ui(None)), 422, "empty"),
        (f"/sessions/{session}/fork", b'{"turns": 1%b}' % (b"0" * 30), 422, "turns"),
        ("/vercel", b'{"id": "t", "messages": []}', 422, "messages"),
    ]:
        response = await site.alice.post(path, content=body, headers=JSON)
        assert (response.status_code, cause in response.json()["error"]) == (status, True), cause
    assert (await site.alice.get(f"/sessions/{session}/events?after=-1")).status_code == 422
    with_bom = b'\xef\xbb\xbf{"text": "a"}\r\n'
    assert (await site.alice.post("/sessions", content=with_bom, headers=JSON)).is_success


async def test_a_user_who_floods_is_refused_alone_and_can_still_read_and_stop(serve):
    site = await serve(max_rate=2)
    session = await site.alice.start()
    await site.alice.start()
    refused = await site.alice.post(f"/sessions/{session}/messages", json={"text": "More"})
    assert refused.status_code == 429 and 0 < int(refused.headers["retry-after"]) <= 60
    assert "More" not in (await site.alice.get(f"/sessions/{session}/messages")).text
    assert (await site.alice.post(f"/sessions/{session}/stop", json={})).status_code == 204
    assert await site.bob.start()
