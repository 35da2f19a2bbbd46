"""The chat as its daily users meet it. The tests share one browser, and so one event loop."""

import asyncio
import base64
import re
from datetime import timedelta

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.support.server import Answer, Call, Fail, Server
from tests.support.waiting import until
from tests.web.browsing import barriers, chromium, tab
from tests.web.hosting import sites
from treadle import (
    Agent,
    Blocked,
    Image,
    Model,
    ModelError,
    Pricing,
    Principal,
    ReasoningDelta,
    Reply,
    ToolCall,
    tool,
)
from treadle.plugins import AskUser, CodeMode, Compaction

pytestmark = [pytest.mark.needs("chromium", "npm"), pytest.mark.asyncio(loop_scope="module")]
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
DOT = {"name": "dot.png", "mimeType": "image/png", "buffer": base64.b64decode(PIXEL)}
ALICE = Principal("alice", ["tools:*"])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as started:
        yield started


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    async with tab(browser) as opened:
        yield opened


@pytest_asyncio.fixture(loop_scope="module")
async def serve(model, tools):
    async with sites(model, tools, "memory") as start:
        yield start


@pytest.fixture
def visit(serve, page):
    async def start(*agent, **options):
        site = await serve(*agent, **options)
        await page.goto(f"{site.url}/#token=alice")
        await expect(box(page)).to_be_focused()
        return site

    return start


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message")


def said(page):
    return page.locator("#messages :is(.bubble, .markdown, .notice):visible")


def note(name, text="A note."):
    return {"name": name, "mimeType": "text/plain", "buffer": text.encode()}


async def enter(page, text):
    await box(page).fill(text)
    await box(page).press("Enter")


async def test_on_a_slow_line_a_message_and_its_files_stay_with_their_chat(serve, page, model):
    site, held = await serve(), []
    model.reply("Hello.")
    await site.agent.session("other", principal=ALICE).run("Other chat")
    await page.route("**/api/sessions", lambda route: held.append(route))
    await page.goto(f"{site.url}/#token=alice")
    await expect(box(page)).to_be_focused()
    files, outbox = page.locator("#files .chip"), page.locator("#outbox")

    await page.locator("#picker").set_input_files([note("sent.txt", "The first file.")])
    await expect(files).to_have_count(1)
    await enter(page, "Slow one")
    await expect(outbox).to_contain_text(re.compile("sent.txt.*Slow one.*Sending"))
    await page.locator("#picker").set_input_files([note("waiting.txt")])
    await expect(files).to_have_count(1)
    await box(page).fill("Half written")
    await until(lambda: held)
    await page.reload()
    await expect(outbox).to_contain_text(re.compile("sent.txt.*Slow one"))
    await expect(files).to_contain_text("waiting.txt")

    await page.get_by_role("link", name="Other chat").click()
    await expect(said(page)).to_have_text(["Other chat", "Hello."])
    await expect(outbox).to_be_empty()
    await expect(files).to_have_count(0)
    await until(lambda: len(held) == 2)
    model.reply("At last.")
    await held[-1].continue_()
    link = page.get_by_role("link", name="Slow one")
    await expect(link).to_be_visible()
    assert "session=other" in page.url
    await link.click()
    await expect(said(page)).to_have_text(["Slow one", "At last."])
    await expect(files).to_contain_text("waiting.txt")
    await expect(box(page)).to_have_value("Half written")
    assert len(model.requests) == 2
    assert model.requests[1].messages[0].parts[0].data == b"The first file."


async def test_a_refused_message_waits_and_a_double_click_sends_it_once(visit, page, model):
    await visit()
    await page.route("**/api/sessions", lambda route: route.fulfill(status=413), times=1)
    await enter(page, "Count")
    await expect(page.locator("#outbox")).to_contain_text("Not sent. That is too large")
    await button(page, "Edit").click()
    await expect(box(page)).to_have_value("Count")
    await button(page, "Send").dblclick(delay=30)
    await until(lambda: model.requests)
    model.reply("One.")
    await expect(said(page)).to_have_text(["Count", "One."])
    assert len(model.requests) == 1


async def test_an_edit_keeps_files_and_steers_and_each_version_stays(visit, page, model):
    site = await visit()
    await page.locator("#picker").set_input_files([DOT])
    await expect(page.locator("#files .chip")).to_have_count(1)
    await enter(page, "Describe it")
    await until(lambda: model.requests)
    await expect(button(page, "Stop")).to_be_visible()
    await enter(page, "In French")
    await expect(page.locator("#queued")).to_contain_text("In French")
    model.reply("A dot.")
    model.reply("Un point.")
    await expect(said(page)).to_have_text(["Describe it", "A dot.", "In French", "Un point."])

    async def edit(place, text, *after):
        await button(page, "Edit").nth(place).click()
        await page.get_by_label("New text").fill(text)
        before, requests = page.url, len(model.requests)
        await page.keyboard.press("Enter")
        await page.wait_for_url(lambda url: url != before)
        [first] = await until(lambda: model.requests[requests:])
        if len(first.messages) == 1:  # The steer joins at the next step.
            model.reply("Wait.")
        model.reply(*after)
        await expect(said(page).last).to_have_text(after[0])
        asked = [message for message in model.requests[-1].messages if message.role == "user"]
        assert type(asked[0].parts[0]) is Image
        return [message.text for message in asked]

    assert await edit(1, "In German", "Ein Punkt.") == ["Describe it", "In German"]
    assert await edit(0, "Name it", "Punkt.") == ["Name it", "In German"]
    versions = page.get_by_role("group", name="Versions")
    await expect(versions).to_have_text("3 / 3")
    await page.keyboard.press("Shift+Tab")
    await button(page, "Next version").press("Enter")
    await expect(said(page).last).to_have_text("Un point.")
    await expect(versions).to_have_text("1 / 3")
    await expect(button(page, "Next version")).to_be_focused()
    await expect(page.locator("#sessions a")).to_have_count(1)

    await page.locator("#sessions button").click()
    await button(page, "Delete…").click()
    await button(page, "Delete").click()
    await expect(page.locator("#sessions")).to_have_text("No chats yet.")
    assert await site.agent.sessions() == []


async def test_regenerating_repeats_no_effect_of_any_version(visit, page, model):
    sent = []

    @tool
    def mail(to: str) -> str:
        """Send a letter."""
        sent.append(to)
        return "Sent."

    await visit({"tools": [mail]})
    model.reply("Shall I?")
    await enter(page, "Write to Ann")
    model.reply(ToolCall("1", "mail", {"to": "ann"}))
    model.reply("It is sent.")
    await button(page, "Regenerate").click()
    await expect(said(page)).to_have_text(["Write to Ann", "It is sent."])
    await button(page, "Previous version").click()
    await expect(said(page).last).to_have_text("Shall I?")
    model.reply(ToolCall("2", "mail", {"to": "ann"}))
    await button(page, "Regenerate").click()
    await expect(button(page, "Approve")).to_be_visible()
    assert sent == ["ann"]


async def test_bad_files_refused_files_and_filtered_replies_are_told_of(visit, page):
    cut = [Answer("See:\n\n```python\nprint('hel", finish="length"), "lo')\n```"]
    async with Server(Answer("It is", finish="refusal"), *cut, images=False) as provider:
        await visit({"model": provider.model()})
        bad = {"name": "a.zip", "mimeType": "application/zip", "buffer": b"\xff\xfe"}
        await page.locator("#picker").set_input_files([note("a.txt"), bad, DOT, note("b.txt")])
        await expect(page.locator("#toast")).to_contain_text("a.zip is not an image")
        await expect(page.locator("#files .chip span")).to_have_text(["a.txt", "dot.png", "b.txt"])
        await enter(page, "Look")
        notices = [
            re.compile("could not read .*dot.png"),
            "A content filter ended this reply early.",
        ]
        await expect(page.locator(".notice")).to_have_text(notices)

        await enter(page, "Code")
        await expect(page.locator(".assistant")).to_have_count(2)
        await expect(button(page, "Copy code")).to_have_count(1)
        await button(page, "Copy code").click()
        assert await page.evaluate("navigator.clipboard.readText()") == "print('hello')"


async def test_a_provider_that_hangs_or_asks_for_a_wait_can_be_tried_again(visit, page, model):
    await page.clock.install()
    await visit()
    await enter(page, "Hello")
    progress = page.locator(".progress")
    await expect(progress).to_contain_text("Thinking…")
    await expect(said(page)).to_have_text(["Hello"])
    await expect(button(page, "Try again")).to_be_hidden()
    await page.clock.fast_forward(30_000)
    await expect(page.get_by_role("timer")).to_have_text(re.compile(r"[3-5]\d s"))
    model.say(ModelError("Slow down.", status=429, retryable=True, retry_after=40))
    await expect(progress).to_contain_text(re.compile(r"Trying again within 4\d s"))
    assert await barriers(page) == []
    await button(page, "Try again").click()
    await expect(page.get_by_role("group", name="Versions")).to_have_text("2 / 2")
    model.reply("Here.")
    await expect(said(page)).to_have_text(["Hello", "Here."])


async def test_the_inspector_has_every_request_on_a_true_timeline(visit, page):
    both = asyncio.Barrier(2)

    @tool(read_only=True)
    async def look(place: str) -> str:
        """Look somewhere."""
        await both.wait()
        await asyncio.sleep(0.2)
        return "Nothing. " * 400

    script = [[Call("look", {"place": it}) for it in "ab"], Call("clerk", {"task": "Ask"})]
    script += ["The clerk's answer.", "Done.", Answer("Well", fault="hang"), "A summary."]
    async with Server(*script) as spare, Server(default=Fail(400)) as broken:
        fallback = spare.model(name="spare", pricing=Pricing(3, 15))
        model = broken.model(fallbacks=[fallback])
        tools = [look, Agent(fallback, name="clerk")]
        plugins = [Compaction(model=fallback)]
        settings = {"model": model, "tools": tools, "plugins": plugins}
        await visit(settings, can_inspect=lambda user: True)
        await enter(page, "Go")
        await expect(said(page).last).to_have_text("Done.")
        await enter(page, "More")
        await expect(page.locator("#draft")).to_contain_text("Well")
        for key in ("Tab", "Tab", "Enter"):  # Past the clip, to Stop.
            await page.keyboard.press(key)
        await expect(said(page).last).to_have_text("Stopped.")
        await expect(box(page)).to_be_focused()
        await enter(page, "/compact")
        await expect(page.get_by_role("dialog")).to_contain_text("Compacted")
        await page.keyboard.press("Escape")
        await button(page, "Inspector").click()
        names = ["Step 1", "Step 2", "clerk", "Step 3", "Stopped", re.compile("compact|summar")]
        await expect(page.locator(".step b")).to_have_text(names)
        assert len(spare.requests) == len(names)
    await expect(page.locator("#usage")).to_have_text(await page.locator("#total").inner_text())
    await expect(page.locator("#total")).to_contain_text("$")
    first, second = [await bar.bounding_box() for bar in (await page.locator("i.tool").all())[:2]]
    assert abs(first["x"] - second["x"]) < first["width"]
    await page.get_by_text("Step 1").click()
    await expect(page.locator("#inspector pre")).to_contain_text("The secret system prompt.")
    assert await barriers(page) == []


async def test_the_sidebar_pages_searches_renames_pins_and_exports(serve, page, model):
    site = await serve()
    for number in range(45):
        answer = "The <b>boiler</b> was serviced." if number == 0 else "Yes."
        model.reply(answer)
        await site.agent.session(f"s{number}", principal=ALICE).run(f"Chat {number}")
    await page.goto(f"{site.url}/#token=alice")
    links, search = page.locator("#sessions a"), page.get_by_role("searchbox")
    await expect(links).to_have_count(40)

    await search.press("Tab")
    await page.keyboard.press("Enter")
    await expect(box(page)).to_be_focused()
    await search.focus()
    for _ in range(10):
        await page.keyboard.press("Tab")
        if await box(page).evaluate("box => box === document.activeElement"):
            break
    await expect(box(page)).to_be_focused()
    await search.press("ArrowDown")
    await page.keyboard.press("ArrowDown")
    await expect(links.nth(1)).to_be_focused()
    await button(page, "Show older chats").press("Enter")
    await expect(links).to_have_count(45)
    await expect(links.nth(40)).to_be_focused()

    await search.fill("servicing boilers")
    await expect(links).to_have_text(["Chat 0The <b>boiler</b> was serviced."])
    await button(page, "Options for Chat 0").click()
    await page.get_by_label("Title").fill("<i>Heating</i>")
    assert await barriers(page) == []
    await button(page, "Rename").click()
    await button(page, "Options for <i>Heating</i>").click()
    await button(page, "Pin").click()
    await expect(page.get_by_role("dialog")).to_be_hidden()
    for number in range(1, 45):
        await site.agent.session(f"s{number}").seed([{"role": "user", "content": "Later"}])
    await page.reload()
    await expect(page.locator("#sessions h2").first).to_have_text("Pinned")
    await links.first.click()
    await expect(page.locator("#title")).to_have_text("<i>Heating</i>")
    await button(page, "Options for <i>Heating</i>").click()
    async with page.expect_download() as saved:
        await button(page, "Export").click()
    text = (await (await saved.value).path()).read_text()
    assert text.startswith("# <i>Heating</i>\n\n## You\n\nChat 0\n\n") and "was serviced." in text


RICH = r"""From $5 to $10, see https://a.test/prices. So \(E = mc^2\), and

$$\frac{a}{b}$$

- [x] Paid
- [ ] Sent
"""


async def test_a_customer_reads_rich_text_and_nothing_for_developers(visit, page, model):
    @tool
    def find_order(order_id: int) -> dict:
        """Look an order up."""
        return {"is_paid": True, "total_cents": 4900 // order_id}

    await visit({"tools": [find_order]})
    model.reply(*(ToolCall(str(id), "find_order", {"order_id": id}) for id in (1, 0)))
    model.reply(RICH)
    await enter(page, "\n".join(f"Line {number} of a long paste" for number in range(80)))
    reply = page.locator(".assistant")
    await expect(reply.get_by_role("link")).to_have_attribute("href", "https://a.test/prices")
    await expect(reply).to_contain_text("From $5 to $10")
    await expect(reply.locator("math :is(msup, mfrac)")).to_have_count(2)
    await expect(reply.get_by_role("checkbox", name="Done")).to_be_checked()
    await expect(page.locator(".bubble")).not_to_contain_text("Line 79")
    await button(page, "Show all").click()
    await expect(page.locator(".bubble")).to_contain_text("Line 79")
    await button(page, "Show less").click()

    model.say(ModelError("No credit on account 7."))
    await enter(page, "Again")
    await expect(page.locator(".notice")).to_contain_text("Something went wrong")
    for summary in await page.locator(".call summary").all():
        await summary.click()
    await expect(page.locator(".call").first).to_contain_text("is paidYes")
    await expect(page.locator(".call[data-status=error] .meta")).to_have_text("Failed")
    assert not re.search(r'Error|[{}_"]|tokens|account 7', await page.locator("main").inner_text())
    assert await barriers(page) == []
    await page.emulate_media(color_scheme="dark")
    await page.set_viewport_size({"width": 390, "height": 800})
    await button(page, "Edit").first.click()
    assert await barriers(page) == []


async def test_seeds_checks_handoffs_questions_scripts_and_schedules(serve, page, model, tools):
    def screen(text):
        if "password" in text:
            raise Blocked("Please do not send passwords.")
        return text.replace("4111", "****") if "4111" in text else None

    @tool(read_only=True, ends_turn=True)
    def receipt() -> dict:
        """End with a receipt."""
        return {"amount_due": 12}

    plugins, checks = [AskUser(), CodeMode()], [lambda answer: None]
    billing = Agent(Model(model), name="billing", tools=[tools[0], receipt], plugins=plugins)
    site = await serve({"handoffs": [billing], "check_input": [screen], "check_output": checks})
    session = site.agent.session("old", principal=ALICE)
    past = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Welcome."}]
    await session.seed(past)
    await session.send("Remind me", at=timedelta(days=1))
    await page.goto(f"{site.url}/?session=old#token=alice")
    await expect(said(page)).to_have_text(["Hi", "Welcome."])
    await page.locator("#scheduled").get_by_role("button", name="Cancel").click()
    await expect(page.locator("#scheduled")).to_be_empty()
    assert not (await session.state()).scheduled

    await enter(page, "My password is x")
    await expect(page.locator(".notice.blocked")).to_have_text("Please do not send passwords.")
    await expect(page.locator("#banner")).to_be_hidden()
    model.reply(ReasoningDelta("Unchecked thought."), ToolCall("1", "transfer_to_billing", {}))
    model.reply(ToolCall("2", "ask_user", {"question": "Which <b>month</b>?"}))
    await enter(page, "Card 4111")
    await expect(page.locator("#requests")).to_have_text("Which <b>month</b>?")
    assert await barriers(page) == []
    script = ToolCall("3", "run_code", {"code": "await add(a=5, b=7)"})
    model.reply(script, ToolCall("5", "add", {"a": 1, "b": 1}))
    model.reply(ToolCall("4", "receipt", {}), Reply())
    await enter(page, "May")
    changed, handoff = "This message was changed before it was read.", "billing has taken over."
    rest = ["Card ****", changed, handoff, "Which <b>month</b>?", "May", "amount due12"]
    await expect(said(page)).to_contain_text(rest)
    await expect(said(page)).to_have_count(4 + len(rest))
    inner = page.locator(".call:has-text('run code') + .inner[data-status=ok]")
    await expect(inner).to_contain_text("add5, 7")
    assert "Unchecked" not in await page.locator("#thread").text_content()
