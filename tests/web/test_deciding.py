"""The desk's part of the HTTP API."""

import pytest

from tests.support.waiting import until
from treadle import Principal, ToolCall, ToolError, tool
from treadle.plugins import Audit

REFUND = ToolCall("1", "refund", {"cents": 5, "note": "hunter2"})


def only_bob(user, request):
    return user.id == "bob"


async def asked(site, model, call=REFUND):
    model.reply(call)
    session = await site.alice.start()
    [request] = (await site.alice.settled(session, "waiting")).pending
    return session, f"/sessions/{session}/approvals/{request['id']}"


@pytest.mark.parametrize("kept", [False, True])
async def test_deleting_a_chat_audits_the_withdrawal_of_its_request(serve, model, tools, kept):
    records, refund = [], tool(tools[1], on_message="keep")
    site = await serve({"tools": [refund], "plugins": [Audit(records.append)]})
    session, _ = await asked(site, model)
    if kept:
        model.reply("It still waits.")
        await site.alice.post(f"/sessions/{session}/messages", json={"text": "And?"})
        await site.alice.settled(session)
    assert (await site.alice.delete(f"/sessions/{session}")).status_code == 204
    last = records[-1]
    assert (last.tool, last.outcome, last.principal) == ("refund", "not_run", "alice")
    assert last.settled_by == "alice"
    assert await site.agent.sessions() == [] and len(model.requests) == 1 + kept


async def test_deleting_a_chat_reads_nobody_elses(serve, model, monkeypatch):
    site, read = await serve(), []
    waiting, _ = await asked(site, model)
    model.reply("Hello.")
    await site.bob.settled(own := await site.bob.start())
    store, original = site.agent.open_store, site.agent.open_store.read
    monkeypatch.setattr(store, "read", lambda id, *more: read.append(id) or original(id, *more))
    assert (await site.bob.delete(f"/sessions/{own}")).status_code == 204
    assert own in read and waiting not in read


async def test_an_edit_cannot_go_past_what_its_approver_may_approve(serve, model, refunds):
    site = await serve(can_approve=lambda user, request: request.arguments["cents"] < 100)
    _, path = await asked(site, model)
    for cents, status in [(100, 403), ("100", 403), (99, 204)]:
        decision = {"approved": True, "arguments": {"cents": cents}}
        assert (await site.bob.post(path, json=decision)).status_code == status
    assert await until(lambda: refunds) == [99]


@pytest.mark.parametrize("fails", [False, True])
async def test_the_desk_has_a_failure_but_no_result_and_no_secret(serve, model, fails):
    @tool(approval=True, redact=["note"])
    def refund(cents: int, note: str) -> str:
        """Send money back."""
        if fails:
            raise ToolError(f"The bank refused {note}.")
        return "A private receipt."

    site = await serve({"tools": [refund]}, can_approve=only_bob)
    session, path = await asked(site, model)
    edits = {"note": "hunter3"}
    assert (
        await site.bob.post(path, json={"approved": True, "arguments": edits})
    ).status_code == 403
    await site.agent.session(session).decide(path.split("/")[-1], True, by="bob", arguments=edits)
    model.reply("Done.")
    await site.alice.settled(session)
    await site.alice.post(f"/sessions/{session}/fork", json={})
    listed = await site.bob.get("/desk?history=9")
    [entry] = listed.json()
    assert (entry["by"], entry["failure"]) == ("bob", "The bank refused ...." * fails)
    assert "hunter" not in listed.text and "receipt" not in listed.text
    assert (await site.bob.get("/desk")).json() == []
    assert (await site.alice.get("/desk?history=9")).json() == []


async def test_a_user_who_may_not_approve_gets_no_unmasked_argument(serve, model):
    site = await serve(
        {"tools": [tool(lambda pin: 1, name="open", approval=True)]}, can_approve=None
    )
    session, _ = await asked(site, model, ToolCall("1", "open", {"pin": "pin-four"}))
    assert "pin-four" not in (await site.alice.settled(session, "waiting")).received


async def test_a_request_in_another_users_name_is_refused(serve):
    site = await serve(authenticate=lambda request: Principal("zoë"))
    for name, status in [("zo%C3%AB", 200), ("alice", 401)]:
        response = await site.alice.get("/sessions", headers={"x-treadle-user": name})
        assert response.status_code == status


@pytest.mark.parametrize(("end", "by"), [("ok", "bob"), ("not_run", "")])
async def test_a_request_that_outlasts_its_turn_ends_alike_in_chat_and_desk(
    serve, model, tools, end, by
):
    refund = tool(tools[1], on_message="keep", summary=lambda cents: f"Refund {cents}")
    site = await serve({"tools": [refund]}, can_approve=only_bob)
    session, path = await asked(site, model)
    model.reply("It still waits.")
    if not by:
        model.reply(ToolCall("2", "withdraw_request", {"request": path.split("/")[-1]}))
    model.reply("Done.")
    await site.alice.post(f"/sessions/{session}/messages", json={"text": "And?"})
    await site.alice.settled(session)
    assert [it["state"] for it in (await site.bob.get("/desk")).json()] == ["open"]
    if by:
        await site.bob.post(path, json={"approved": True})
    else:
        await site.alice.post(f"/sessions/{session}/messages", json={"text": "Forget it."})
    call = (await site.alice.settled(session)).messages[1]
    assert (call["status"], call["decided_by"], call["summary"]) == (end, by, "Refund 5")
    [entry] = (await site.bob.get("/desk?history=9")).json()
    assert (entry["outcome"], entry["by"]) == (end, by)
