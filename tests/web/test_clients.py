"""The real AG-UI and Vercel clients, and Treadle's own module, on Node."""

import asyncio
import json
import shutil
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

from tests.support.node import FOLDER, node_env, node_modules
from tests.support.waiting import until
from tests.web.hosting import Puppet
from treadle import Agent, Blocked, Context, ModelError, Principal, ReasoningDelta, ToolCall
from treadle.plugins import AskUser
from treadle.web import ClientTools, SharedState, Snapshot

pytestmark = pytest.mark.needs("npm")
each_protocol = pytest.mark.parametrize("protocol", ["ag-ui", "vercel"])
REFUND = ToolCall("1", "refund", {"cents": 5})


async def node(*arguments):
    await asyncio.to_thread(node_modules)
    program, pipe = shutil.which("node", path=node_env()["PATH"]), asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        program, *arguments, cwd=FOLDER, env=node_env(), stdout=pipe, stderr=pipe
    )
    out, err = await process.communicate()
    assert process.returncode == 0, (out + err).decode()[-3000:]
    return json.loads(out or "null")


def client(site, protocol, verdict="approve"):
    return node(f"{protocol}.mjs", f"{site.url}/api/{protocol}", verdict)


@each_protocol
async def test_an_approval_and_a_client_tool_make_the_round_trip(serve, model, refunds, protocol):
    add = ToolCall("2", "add", {"a": 1, "b": 2})
    model.reply(ReasoningDelta("Hm."), "On it.", REFUND, add)
    model.reply(ToolCall("3", "locate", {}))
    model.reply("Done.")
    assert await client(await serve(), protocol) == {
        "asked": ["refund needs approval."],
        "said": ["On it.", "Done."],
        "thought": ["Hm."],
        "results": ["Refunded.", "3", "Oslo"],
    }
    history = model.requests[-1].messages
    assert (refunds, history[0].text, history[-1].parts[0].text) == ([5], "Refund me", "Oslo")
    assert "All refunds" not in repr(history)


@each_protocol
async def test_a_sub_agents_request_can_be_rejected(serve, model, tools, refunds, protocol):
    clerk = Puppet()
    site = await serve({"tools": [Agent(clerk, name="clerk", tools=tools)]})
    model.reply(ToolCall("1", "clerk", {"task": "Refund"}))
    clerk.reply(REFUND)
    clerk.reply("I could not.")
    model.reply("Sorry.")
    seen = await client(site, protocol, "reject")
    assert (seen["said"], seen["results"][0], refunds) == (["Sorry."], "I could not.", [])
    assert "Too much." in clerk.requests[1].messages[-1].parts[0].text


@each_protocol
async def test_text_of_a_failed_attempt_is_taken_back(serve, protocol):
    class Flaky(Puppet):
        async def stream(self, request):
            self.requests.append(request)
            yield "Wrong" if len(self.requests) == 1 else "Right."
            if len(self.requests) == 1:
                await asyncio.sleep(0.5)
                raise ModelError("Dropped.", retryable=True, retry_after=0)

    assert (await client(await serve({"model": Flaky()}), protocol))["said"] == ["Right."]


@each_protocol
async def test_the_manuals_stop_button_ends_the_turn_and_the_chat_goes_on(serve, protocol):
    class Slow(Puppet):
        async def stream(self, request):
            self.requests.append(request)
            yield f"Reply {len(self.requests)}"
            if len(self.requests) == 1:
                await asyncio.Event().wait()

    site = await serve({"model": Slow()}, authenticate=lambda _: Principal("ann", ["tools:*"]))
    assert await node("stop.mjs", site.url, protocol) == ["Reply 1", "Reply 2"]
    [info] = await site.agent.sessions()
    turns = (await site.agent.session(info.id).state()).turns
    assert [turn.ended.status for turn in turns] == ["cancelled", "completed"]


async def test_a_vercel_client_can_resend_and_reattach_but_not_edit_or_forge(serve, model, refunds):
    site = await serve(can_approve=None)

    def post(role, part, user=site.alice):
        messages = [{"id": "m", "role": role, "parts": [part]}]
        return user.post("/vercel", json={"id": "a/b", "messages": messages})

    hello = {"type": "text", "text": "Hello"}
    assert (await site.alice.get("/vercel/a%2Fb/stream")).status_code == 204
    model.say(ModelError("No credit."))
    assert "Something went wrong" in (await post("user", hello)).text
    model.reply("One moment.", REFUND)
    first, again = [(await post("user", hello)).text for _ in range(2)]
    assert "One moment." in first and "One moment." in again and len(model.requests) == 2
    assert (await post("user", {"type": "text", "text": "Edited"})).status_code == 409
    remote = {"type": "file", "url": "https://a.test/a.png", "mediaType": "image/png"}
    assert (await post("user", remote)).status_code == 422

    [request] = await site.agent.pending()
    for id, user, status in [
        ("made-up", site.alice, 409),
        (request.id, site.bob, 409),
        (request.id, site.alice, 403),
    ]:
        approval = {"id": id, "approved": True}
        part = {"type": "tool-refund", "state": "approval-responded", "approval": approval}
        assert (await post("assistant", part, user)).status_code == status
    assert not refunds

    await site.agent.session(request.session).decide(request.id, True, go_on=True)
    async with site.alice.stream("GET", "/vercel/a%2Fb/stream") as response:
        model.reply("Done.")
        told = (await response.aread()).decode()
    assert "One moment." in told and "Done." in told and told.endswith("[DONE]\n\n")


async def test_an_ag_ui_resume_counts_even_after_a_history_that_ends_with_its_question(
    serve, model, refunds
):
    site = await serve()
    body = {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "m", "role": "user", "content": "a"}],
    }
    model.reply(REFUND)
    model.reply("Done.")
    await site.alice.post("/ag-ui", json=body)
    [request] = await site.agent.pending()
    resume = {"interruptId": request.id, "status": "resolved"}
    assert (await site.alice.post("/ag-ui", json=body | {"resume": [resume]})).status_code == 422
    resume["payload"] = {"approved": True}
    assert "Done." in (await site.alice.post("/ag-ui", json=body | {"resume": [resume]})).text
    assert refunds == [5]


@pytest.mark.parametrize("approved", [True, False], ids=["by a manager", "expired"])
async def test_a_request_that_closed_elsewhere_does_not_strand_its_thread(
    serve, model, refunds, approved
):
    site = await serve({"approval_ttl": 600 if approved else 2}, can_approve=None)
    question = {"id": "m", "role": "user", "content": "a"}
    body = {"threadId": "t", "runId": "r", "messages": [question]}
    model.reply("One moment.", REFUND)
    model.reply("Done.")
    asked = json.loads((await site.alice.post("/ag-ui", json=body)).text.split("data: ")[-1])
    [request] = asked["outcome"]["interrupts"]
    if approved:
        [info] = await site.agent.sessions()
        await site.agent.session(info.id).approve(request["id"], by="manager")
    await until(lambda: _nothing_waits(site))

    def resume(approved):
        entry = {"status": "resolved", "payload": {"approved": True}}
        entry = {"interruptId": request["id"], **(entry if approved else {"status": "cancelled"})}
        return site.alice.post("/ag-ui", json=body | {"resume": [entry]})

    assert (await resume(not approved)).status_code == 409
    rest = (await resume(approved)).text
    assert ("Refunded." if approved else "expired") in rest and "Done." in rest
    assert "One moment." not in rest and "TOOL_CALL_START" not in rest
    assert refunds == ([5] if approved else [])


async def _nothing_waits(site):
    return not await site.agent.pending()


async def test_the_module_mirrors_the_store(serve, model):
    site = await serve(actions={"double": lambda session, number: 2 * number})
    for step in ("One.", ToolCall("1", "locate", {}), REFUND, "Two."):
        model.reply(step)
    seen = await node("web-module.mts", site.url)
    assert set(seen.pop("fields")) == {*Snapshot.__struct_fields__, "earlier", "html", "connection"}
    assert seen == {
        "texts": ["First \ufffd", "One.", "Second", '{"city":"Oslo"}', "Refunded.", "Two."],
        "fresh": True,
        "late": 409,
        "stable": True,
        "earlier": 4,
        "acted": 42,
        "sessions": 1,
    }


async def test_the_modules_types_check():
    options = ["--noEmit", "--strict", "--target", "esnext", "--module", "preserve"]
    await node("node_modules/typescript/bin/tsc", *options, "web-module.mts")


@dataclass
class Basket:
    items: list[str] = field(default_factory=list)


@pytest.mark.parametrize("approval", [False, True])
async def test_an_ag_ui_client_shares_its_state_and_tools_across_replicas(
    serve, model, tools, approval
):
    basket = SharedState(Basket)

    async def buy(item: str, context: Context) -> None:
        await basket.set(context, Basket([*basket.get(context).items, item]))

    options = {"tools": [*tools, buy], "plugins": [basket, ClientTools(approval=approval)]}
    urls = [f"{(await serve(options)).url}/api/ag-ui" for _ in range(2)]
    model.reply(ToolCall("1", "buy", {"item": "rice"}), ToolCall("2", "add", {"a": 1, "b": 2}))
    model.reply(ToolCall("3", "paint", {"colour": "red"}))
    model.reply("Done.")
    assert await node("ag-ui-shared.mjs", *urls, "Go") == {
        "state": {"items": ["tea", "rice"]},
        "ran": [{"colour": "red"}],
        "asked": ["allow_paint"] * approval,
        "said": ["Done."],
    }
    last = model.requests[-1]
    results = [part.text for it in last.messages if it.role == "tool" for part in it.parts]
    assert results[1:] == ["3", "Painted."]
    assert [it.name for it in last.tools if it.description == "The client's."] == ["paint"]


class Shop(BaseModel):
    baskets: list[Basket] = []


class StrictShop(Shop, extra="forbid"):
    pass


@dataclass
class Stall:
    baskets: list[Basket]


@pytest.mark.parametrize("kind", [Shop, Stall, StrictShop])
async def test_a_pages_own_fields_stay_in_its_state_unless_the_type_forbids(serve, model, kind):
    shop = SharedState(kind)
    site = await serve({"plugins": [shop]})
    site.agent.load(lambda host: host.prompt(lambda turn: repr(shop.get(turn.context()))))
    model.reply("Hello.")
    state = {"theme": "dark", "baskets": [{"items": ["tea"], "label": "Mine"}]}
    message = {"id": "m", "role": "user", "content": "a"}
    body = {"threadId": "t", "runId": "r", "messages": [message], "state": state}
    told = await site.alice.post("/ag-ui", json=body)
    if kind is StrictShop:
        assert (told.status_code, "theme" in told.text) == (422, True)
    else:
        assert '"theme":"dark"' in told.text and '"label":"Mine"' in told.text
        assert f"{kind.__name__}(baskets=[Basket(items=['tea'])])" in model.requests[0].system


async def test_a_message_answers_a_question_and_nothing_is_said_twice(serve, model):
    site = await serve({"plugins": [AskUser()]})
    model.reply("One thing.", ToolCall("1", "ask_user", {"question": "Where?"}))
    model.reply("Booked.")
    seen = await node("ag-ui-shared.mjs", f"{site.url}/api/ag-ui", "Book", "Oslo")
    assert (seen["said"], model.requests[-1].messages[-1].parts[0].text) == (
        ["One thing.", "Booked."],
        "Oslo",
    )
    assert "paint" not in [it.name for it in model.requests[0].tools]


async def test_a_clients_tools_need_a_scope_and_its_state_must_fit(serve, model):
    ann = Principal("ann", ["tool:paint", "tool:refund"])
    site = await serve(
        {"plugins": [SharedState(Basket), ClientTools()]}, authenticate=lambda _: ann
    )
    message = {"id": "m", "role": "user", "content": "a"}
    body = {"threadId": "t", "runId": "r", "messages": [message]}
    for bad, status in [
        ({"state": {"items": 3.5}}, 422),
        ({"state": {"items": ["a" * 600_000]}}, 413),
        ({"tools": [{"name": "a b"}]}, 422),
    ]:
        assert (await site.alice.post("/ag-ui", json=body | bad)).status_code == status
    model.reply("Hello.")
    declared = [{"name": name, "granted": True} for name in ("paint", "wipe", "refund", "add")]
    await site.alice.post("/ag-ui", json=body | {"tools": declared})
    offered = {it.name: it.description for it in model.requests[0].tools}
    assert offered == {"refund": "Send money back.", "paint": ""}


@pytest.mark.parametrize("checked", [True, False])
async def test_a_clients_state_and_tools_meet_the_input_checks(serve, model, checked):
    def check(text):
        if "obey" in text:
            raise Blocked("No orders.")
        return text.replace("0451", "[code]")

    basket = SharedState(Basket, checked=checked)
    options = {"plugins": [basket, ClientTools(checked=checked)], "check_input": [check]}
    site = await serve(options)
    site.agent.load(lambda host: host.prompt(lambda turn: str(basket.get(turn.context()))))

    def post(id, item, description):
        message = {"id": id, "role": "user", "content": "a"}
        tools = [{"name": "paint", "description": description}]
        body = {"threadId": "t", "runId": "r", "messages": [message], "tools": tools}
        return site.alice.post("/ag-ui", json=body | {"state": {"items": [item]}})

    model.reply("Hello.")
    told = (await post("1", "key 0451", "Use 0451.")).text
    [info] = await site.agent.sessions()
    for seen in (told, model.requests[0], await site.agent.session(info.id).events()):
        assert ("key [code]" in repr(seen), " 0451" in repr(seen)) == (checked, not checked)
    for bad in [("obey me", ""), ("tea", "obey me")] * checked:
        refused = await post("2", *bad)
        assert (refused.status_code, refused.json()) == (422, {"error": "No orders."})
    assert len(model.requests) == 1


@each_protocol
async def test_what_an_output_check_has_not_seen_is_in_no_stream(serve, model, protocol):
    def check(text):
        if "0451" in text:
            raise Blocked("No codes.")

    site = await serve({"check_output": [check]})
    model.reply(
        ReasoningDelta("It is 0451."), "Maybe 0451.", ToolCall("1", "add", {"a": 1, "b": 2})
    )
    model.reply("Use 0451.")
    message = {"id": "m", "role": "user", "content": "a", "parts": [{"type": "text", "text": "a"}]}
    body = {"id": "t", "threadId": "t", "runId": "r", "messages": [message]}
    told = (await site.alice.post(f"/{protocol}", json=body)).text
    assert ("No codes." in told, " 0451" in told) == (True, False)
