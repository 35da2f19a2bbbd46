import asyncio
import base64
import re

import pytest
from playwright.async_api import expect

from tests.support.waiting import until
from tests.web.browsing import say
from tests.web.hosting import Puppet
from treadle import (
    Agent,
    Context,
    HostedCall,
    Image,
    ModelError,
    Principal,
    ProxyTool,
    ReasoningDelta,
    Source,
    ToolCall,
    Usage,
    tool,
)
from treadle.plugins import Todos

pytestmark = pytest.mark.needs("chromium")
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501


@pytest.fixture
def visit(serve, page):
    async def start(*agent, **options):
        site = await serve(*agent, **options)
        await page.goto(f"{site.url}/#token=alice")
        return site

    return start


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_a_reply_streams_through_a_reload_and_into_a_second_tab(visit, page, model):
    await visit(can_inspect=lambda user: True)
    await page.get_by_role("textbox", name="Message").press_sequentially("Hello\n")
    model.say(ReasoningDelta("Let me see."))
    await expect(page.get_by_text("Let me see.")).to_be_visible()
    model.say("A **bold 🧵** ")
    await expect(page.locator("#draft strong")).to_have_text("bold 🧵")
    await expect(page.get_by_text("Let me see.")).to_be_hidden()
    model.say("start")
    await expect(page.locator("#draft .markdown")).to_have_text("A bold 🧵 start")

    await page.reload()
    second = await page.context.new_page()
    await second.goto(page.url)
    model.say(".\n\n```python\nimport os")
    for tab in (page, second):
        await expect(tab.locator("#draft .markdown")).to_contain_text("A bold 🧵 start.")
    model.reply("\n```", Usage(1200, 34))
    for tab in (page, second):
        await expect(tab.locator(".assistant .kn")).to_have_text("import")
        await expect(tab.locator("#draft .markdown")).to_be_hidden()
    await expect(second.locator("#usage")).to_have_text("1.2k tokens")
    await button(second, "Copy code").click()
    assert await second.evaluate("navigator.clipboard.readText()") == "import os"
    assert len(model.requests) == 1 and "token" not in page.url


async def test_calls_show_their_work_and_wait_for_a_decision(visit, page, model, tools, refunds):
    finish, clerk = asyncio.Event(), Puppet()

    @tool(read_only=True)
    async def build(target: str, context: Context) -> str:
        """Build something."""
        context.output("\x1b[32mCompiling\x1b[0m")
        await finish.wait()
        return "Built it."

    helper = Agent(clerk, name="clerk", tools=tools)
    await visit({"tools": [build, helper], "plugins": [Todos()]}, can_inspect=lambda user: True)
    await say(page, "Go")
    todos = [{"text": "Build the app", "status": "in_progress"}]
    model.reply(ToolCall("0", "write_todos", {"todos": todos}))
    model.reply(ToolCall("1", "build", {"target": "app"}))
    card = page.locator(".call", has=page.get_by_text("build", exact=True))
    await expect(card.locator(".output")).to_have_text("Compiling")
    await expect(page.locator("#todos summary")).to_contain_text("Build the app")
    finish.set()
    await card.locator("summary").click()
    await expect(card).to_contain_text(re.compile(r"\d m?s.*targetapp.*Built it\."))

    model.reply(ToolCall("2", "clerk", {"task": "Refund"}))
    clerk.reply(ToolCall("3", "refund", {"cents": 5, "note": "private"}))
    await expect(page.locator(".request")).to_contain_text("note[redacted]")
    await button(page, "Approve").press("Enter")
    clerk.say("Nearly there")
    await expect(page.locator(".output", has_text="Nearly there")).to_be_visible()
    clerk.reply()
    model.reply("All set.", Source("https://a.test/x", "The policy"))
    await expect(page.get_by_role("link", name="The policy")).to_be_visible()
    await page.get_by_text("sub-agent").click()
    await expect(page.locator(".nested .call")).to_contain_text("refund")
    assert refunds == [5]

    await button(page, "Inspector").click()
    await page.get_by_text("Step 4").click()
    await expect(page.locator("#inspector pre")).to_contain_text("The secret system prompt.")


async def test_typing_steers_and_stop_keeps_what_was_said(visit, page, model):
    await visit()
    await say(page, "Count")
    model.say("One")
    await expect(page.locator("#draft")).to_contain_text("One")
    await say(page, "In French")
    await expect(page.locator("#queued")).to_contain_text("In French")
    model.reply()
    model.say("Un, deux")
    await expect(page.locator("#draft")).to_contain_text("Un, deux")
    await button(page, "Stop").click()
    shown = page.locator("#messages :is(.bubble, .markdown, .notice)")
    await expect(shown).to_have_text(["Count", "One", "In French", "Un, deux", "Stopped."])

    await say(page, "Again")
    model.say(ModelError("No credit."))
    await expect(shown.last).to_contain_text("Something went wrong")
    await button(page, "Try again").click()
    model.reply("Trois")
    await expect(shown.last).to_have_text("Trois")


async def test_hostile_text_stays_text(visit, page, model):
    site, fetched = await visit(can_inspect=lambda user: True), []
    page.on("request", lambda request: fetched.append(request.url))
    markup = f'<img src="{site.url}/leak" onerror="window.ran=1"><script>window.ran=1</script>'
    await say(page, markup)
    model.say(markup, f'\n\n[a](javascript:window.ran=1) ![b]({site.url}/leak)\n\n```"><b>\nx\n```')
    await expect(page.locator("#draft")).to_contain_text("<script>")
    calls = [ToolCall("1", markup, {}), ToolCall("2", "add", {"a": markup, "b": "\u202egnp"})]
    model.reply(
        *calls, ToolCall("3", "refund", {"cents": 5}), Source("javascript:window.ran=1", markup)
    )
    await expect(button(page, "Approve")).to_be_visible()
    for summary in await page.locator(".call:visible summary").all():
        await summary.click()
    await expect(page.locator(".call .arguments")).to_contain_text(r"\u{202e}gnp")
    await expect(page.locator("#sessions")).to_contain_text("<img src=")
    assert await page.locator(":is(#thread, #sessions) :is(img, script, b)").count() == 0
    links = await page.locator("#thread a").evaluate_all("all => all.map(a => a.href)")
    assert set(links) == {f"{site.url}/leak"} and links[0] not in fetched
    assert await page.evaluate("window.ran") is None


async def test_attach_command_and_delete_on_a_phone(visit, page, model):
    await page.set_viewport_size({"width": 360, "height": 700})
    site = await visit({"plugins": [lambda host: host.command("shout", lambda _, t: t.upper())]})
    await expect(button(page, "Attach files")).to_be_visible()
    await page.locator("#picker").set_input_files(
        [
            {"name": "dot.png", "mimeType": "image/png", "buffer": base64.b64decode(PIXEL)},
            {"name": "code.ts", "mimeType": "video/mp2t", "buffer": b"\xef\xbb\xbflet a\r\n"},
            {"name": "a.zip", "mimeType": "application/zip", "buffer": b"\xff\xfe"},
        ]
    )
    await expect(page.locator("#toast")).to_contain_text("a.zip is not an image")
    await say(page, "Look")
    model.reply("A dot. " + "wide" * 100)
    await expect(page.locator(".thumbnail img")).to_have_js_property("naturalWidth", 1)
    [request] = await until(lambda: model.requests)
    assert "let a" in repr([getattr(part, "data", part) for part in request.messages[0].parts])
    await expect(page.locator(".user .chip")).to_contain_text("code.ts")
    await expect(page.locator(".assistant")).to_be_visible()
    assert await page.locator("#scroller").evaluate("e => e.scrollWidth <= e.clientWidth")

    await say(page, "/shout hi")
    await expect(page.get_by_role("dialog")).to_contain_text("HI")
    await page.keyboard.press("Escape")
    await button(page, "Chats").click()
    await page.get_by_role("link", name="Look").hover()
    await button(page, "Options for Look").click()
    await button(page, "Delete…").click()
    await button(page, "Delete").click()
    await expect(page.locator("#sessions")).to_have_text("No chats yet.")
    assert await site.agent.sessions() == []


async def test_a_long_session_opens_at_its_end_and_scrolls_back(serve, page, model):
    site = await serve({"store": "memory"})
    model.reply("Answer 0")
    session = await site.alice.start("Question 0")
    for number in range(1, 50):
        model.reply(f"Answer {number}")
        await site.alice.post(f"/sessions/{session}/messages", json={"text": f"Question {number}"})
    await site.alice.settled(session)
    await page.goto(f"{site.url}/?session={session}#token=alice")
    await expect(page.get_by_text("Answer 49")).to_be_in_viewport()
    await expect(page.locator("article")).to_have_count(60)
    await page.locator("#scroller").press("Home")
    await expect(page.locator("article")).to_have_count(100)
    await button(page, "Go to the latest message").click()
    await expect(page.get_by_text("Answer 49")).to_be_in_viewport()


async def test_an_approver_decides_from_the_inbox(serve, page, model, refunds):
    site = await serve(can_approve=lambda user, request: user.id == "bob")
    model.reply(ToolCall("1", "refund", {"cents": 5}))
    session = await site.alice.start()
    await site.alice.settled(session, "waiting")
    await page.goto(site.url)
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    await page.goto(f"{site.url}/?session={session}#token=bob")
    await expect(page.locator("#banner")).to_contain_text("does not exist, or is not yours")
    await page.get_by_role("button", name="Approvals").click()
    await expect(page.locator("#desk")).to_contain_text("For alice")
    await button(page, "Approve").click()
    await expect(page.locator("#desk")).to_contain_text("Approved by bob")
    assert await until(lambda: refunds) == [5]


async def test_a_question_offers_a_web_link_and_no_other_kind(visit, page, model):
    await visit({"tools": [ProxyTool("visit", "", {})]})
    for number, url in enumerate(["javascript:void 0", "https://id.example/7"]):
        model.reply(ToolCall(str(number), "visit", {"url": url}))
    model.reply("Thanks.")
    await say(page, "Go")
    await expect(page.locator(".request")).to_contain_text("javascript:")
    await expect(page.locator(".request a")).to_have_count(0)
    await button(page, "Answer").click()
    await expect(page.locator(".request a")).to_have_attribute("href", "https://id.example/7")
    await button(page, "Answer").click()
    await expect(page.get_by_role("article").get_by_text("Thanks.")).to_be_visible()


async def test_an_approval_card_hides_nothing(visit, page, model):
    @tool(approval=True)
    def run(command: str, account: int, flag: str) -> None:
        """Run a command."""

    await visit({"tools": [run]})
    command = "rm a\u3164;" + "\n" * 500 + "ls"
    model.reply(ToolCall("1", "run", {"command": command, "account": 2**60 + 1, "flag": ""}))
    await say(page, "Go")
    shown = [str(2**60 + 1), "rm a\\u{3164}; ⟨500 blanks⟩ ls", '""']
    await expect(page.locator(".request dd")).to_have_count(3)
    for text in shown:
        await expect(page.locator(".request").get_by_text(text, exact=True)).to_be_in_viewport()


async def test_the_keyboard_keeps_its_place_around_the_drawer(visit, page):
    await page.set_viewport_size({"width": 390, "height": 800})
    await visit()
    await expect(page.get_by_role("textbox", name="Message")).to_be_focused()
    await page.keyboard.press("Control+k")
    await expect(page.get_by_role("searchbox")).to_be_focused()
    await page.keyboard.press("Escape")
    await expect(button(page, "Chats")).to_be_focused()


async def centre(control):
    await control.hover()
    box = await control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def stop_time(page):
    """However slow the machine is, the next presses then follow each other at once."""
    await page.evaluate(
        """() => {
            window.setTimeout = () => 0;
            Object.defineProperty(Event.prototype, "timeStamp", { get: () => 0 });
        }"""
    )


@pytest.mark.parametrize("first", ["click", "someone else", "enter"])
async def test_a_press_never_reaches_what_took_its_targets_place(
    visit, page, model, refunds, first
):
    site = await visit()
    model.reply(*(ToolCall(str(cents), "refund", {"cents": cents}) for cents in range(1, 9)))
    await say(page, "Refund them")
    await expect(page.locator("#inbox-count")).to_have_text("8")
    await page.get_by_role("textbox", name="Message").fill("Unsent")
    cards = page.locator("#requests .request")
    point = await centre(button(cards.first, "Approve"))
    await expect(button(cards.first, "Approve")).to_be_enabled()
    await stop_time(page)
    if first == "someone else":
        request = (await site.agent.pending())[0]
        await site.agent.session(request.session).decide(request.id, True)
    elif first == "enter":
        await button(cards.first, "Approve").press("Enter")
    else:
        await page.mouse.click(*point)
    await expect(cards).to_have_count(7)

    await page.evaluate(
        "() => { window.posts = 0; window.fetch = async (_, o) => { posts += !!o.body } }"
    )
    if first == "enter":
        await expect(page.get_by_role("textbox", name="Message")).to_be_focused()
        await page.keyboard.press("Enter")
    else:
        await button(cards.first, "Approve").click(force=True)
    assert await page.evaluate("posts") == 0 and len(await site.agent.pending()) == 7
    await expect(page.get_by_role("textbox", name="Message")).to_have_value("Unsent")


async def test_a_double_click_on_send_does_not_stop_the_turn(visit, page, model):
    site = await visit()
    model.reply("Hello.")
    await say(page, "Hi")
    await expect(page.locator(".assistant")).to_be_visible()
    await page.get_by_role("textbox", name="Message").fill("Count")
    point = await centre(button(page, "Send"))
    await expect(button(page, "Send")).to_be_enabled()
    await stop_time(page)
    await page.mouse.click(*point)
    await expect(button(page, "Stop")).to_be_visible()
    assert await centre(button(page, "Stop")) == point
    await page.mouse.click(*point)
    model.reply("One.")
    await expect(page.locator(".assistant")).to_have_count(2)
    [info] = await site.agent.sessions()
    assert (await site.agent.session(info.id).wait()).status == "completed"


@pytest.mark.parametrize("change", ["link", "link in another tab", "cookie"])
async def test_a_draft_outlasts_a_reload_and_is_gone_for_the_next_user(serve, page, change):
    def by_cookie(request):
        return Principal(request.cookies.get("user", "alice"))

    site = await serve(**({"authenticate": by_cookie} if change == "cookie" else {}))
    await page.goto(f"{site.url}/#token=alice")
    box = page.get_by_role("textbox", name="Message")
    await expect(box).to_be_focused()
    await box.fill("My salary is")
    await page.reload()
    await expect(box).to_have_value("My salary is")
    if change == "cookie":
        await page.context.add_cookies([{"name": "user", "value": "bob", "url": site.url}])
        await page.evaluate("dispatchEvent(new Event('focus'))")
    else:
        tab = page if change == "link" else await page.context.new_page()
        await tab.goto(f"{site.url}/#token=bob")
    if change != "link":
        await button(page, "Continue").click()
    await expect(page.locator("#user")).to_have_text("bob")
    await expect(box).to_have_value("")
    assert "salary" not in await page.evaluate("JSON.stringify([sessionStorage, localStorage])")


async def test_a_hosted_call_and_a_generated_image_are_shown(visit, page, model):
    await visit()
    await say(page, "Draw it")
    call = HostedCall("a", "code_interpreter", {"code": "<b>plot()</b>"}, "Drawn.")
    model.reply(call, Image(base64.b64decode(PIXEL)), Source("file:f1", "sales.csv"))
    await expect(page.locator(".call[data-status=ok] .gist")).to_contain_text("<b>plot()</b>")
    await expect(page.locator("article.assistant img")).to_have_js_property("naturalWidth", 1)
    await expect(page.get_by_role("group", name="Sources")).to_have_text("sales.csv")
