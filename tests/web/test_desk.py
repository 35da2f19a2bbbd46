"""The desk in a browser, with separate people, at the widths of a desktop and of a phone."""

import re
from contextlib import suppress
from datetime import date

import pytest
import pytest_asyncio
from playwright.async_api import Error, expect

from examples.support_desk.desk import create_desk
from examples.support_desk.stand_in import StandIn
from tests.support.waiting import until
from tests.web.browsing import barriers, chromium, say
from tests.web.hosting import hosted
from tests.web.office import DESKTOP, PHONE, choose, go, look, office_in, refund

pytestmark = [pytest.mark.needs("chromium", "npm"), pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(
    scope="module", loop_scope="module", params=[DESKTOP, PHONE], ids=["desktop", "phone"]
)
async def building(browser, request):
    async with office_in(browser, request.param) as office:
        yield office


@pytest_asyncio.fixture(loop_scope="module")
async def office(building):
    yield building
    for page in (building.alice, building.maria, building.omar):
        await go(page, "")
    await building.tidy()
    problems, building.problems = building.problems, []
    assert problems == []


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def press(within, name):
    """The page ignores a button that has come under a resting pointer, so this aims afresh."""
    await getattr(within, "page", within).mouse.move(0, 0)
    await button(within, name).click()


def card(page, title):
    return page.get_by_role("group", name=title).and_(page.locator(".request"))


async def at_desk(page, waiting):
    """Open the desk, without the cards of an earlier test."""
    await go(page, "#desk")
    await expect(page.locator("#desk .request:not([data-state=closed])")).to_have_count(waiting)
    await button(page, "Clear decided").evaluate("it => it.click()")
    await expect(page.locator("#desk .request")).to_have_count(waiting)


async def expect_no_barriers(page):
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme)
        assert await barriers(page) == []


async def test_the_desk_says_how_many_wait_and_keeps_a_card_for_what_came_of_it(office):
    maria, alice = office.maria, office.alice
    await maria.evaluate(  # A browser with no screen shows none, and so allows none.
        """() => { window.told = []; window.Notification = class {
            static permission = "granted"; constructor(_, { body }) { told.push(body) } } }"""
    )
    await go(alice, f"?session={await office.ask(refund(1))}")
    await look(maria)
    await expect(maria).to_have_title(re.compile(r"^\(1\) "))
    assert await maria.evaluate("told") == ["Refund $49.00 on ticket 1"]
    way_in = button(maria, "1 waiting for you" if office.size is PHONE else "Approvals 1")
    await expect(way_in).to_be_in_viewport()
    await way_in.click()
    await expect(card(alice, "Refund $49.00 on ticket 1").get_by_text("4900")).to_be_hidden()
    await expect(button(alice, "Approve")).to_have_count(0)

    await office.ask(refund(2), who="bob")
    await expect(card(maria, "ticket 2")).to_contain_text("For bob")  # With nobody looking anew.
    place = await card(maria, "ticket 2").bounding_box()
    await press(card(maria, "ticket 1"), "Approve")
    await expect(card(maria, "ticket 1")).to_contain_text("Approved by maria · Done")
    assert await card(maria, "ticket 2").bounding_box() == place and office.ran == [(1, 4900)]
    await expect(alice.locator(".call")).to_contain_text("ticket 1Approved by maria")
    assert not (await alice.title()).startswith("(")

    await at_desk(office.omar, 1)
    await press(office.omar, "History")
    await expect(office.omar.locator(".request:visible")).to_contain_text(["Approved by maria"])
    await expect_no_barriers(office.omar)
    await office.omar.get_by_role("button", name="Waiting").first.click()


async def test_several_are_filtered_grouped_and_decided_at_once(office):
    maria = office.maria
    for ticket, who in enumerate(["alice", "bob", "alice", "bob"]):
        await office.ask(refund(ticket), who=who)
    await at_desk(maria, 4)
    await maria.get_by_label("Group").select_option("By person")
    await expect(maria.locator("#desk h2:not(.unseen)")).to_have_text(["For alice", "For bob"])
    await maria.get_by_label("Select all").check()
    await maria.get_by_label("Filter").fill("BOB")
    await expect_no_barriers(maria)
    await press(maria, "Approve 2")
    await expect(maria.get_by_text("Approved by maria")).to_have_count(2)
    await maria.get_by_label("Filter").fill("")
    await maria.get_by_label("Reason for all").fill("Too late")
    await press(maria, "Reject 2")
    await expect(maria.get_by_text("Rejected by maria: Too late")).to_have_count(2)
    await maria.get_by_label("Group").select_option("No groups")
    assert sorted(office.ran) == [(1, 4900), (3, 4900)]


async def test_an_approver_sees_and_edits_arguments_and_no_declared_secret(office):
    maria, markup = office.maria, "<img src=x onerror=alert(1)>\u202e"
    await office.ask(("transfer", {"token": "BTC", "amount": 2, "memo": markup}), refund(1))
    await at_desk(maria, 2)
    transfer = card(maria, "transfer")
    await expect(transfer.locator("dd")).to_have_text(["2", markup[:-1] + r"\u{202e}", "BTC"])
    await press(card(maria, "ticket 1"), "Edit")
    await expect(card(maria, "ticket 1").locator(".field")).to_have_text(["cents", "ticket"])
    await choose(card(maria, "ticket 1"), {"cents": "20.5"})
    await press(card(maria, "ticket 1"), "Approve with changes")
    await expect(card(maria, "ticket 1").get_by_role("alert")).to_contain_text("not valid")
    await press(transfer, "Edit")
    await choose(transfer, {"amount": "0.5"})
    await press(transfer, "Approve with changes")
    await expect(transfer).to_contain_text("Approved by maria, with amount changed to 0.5 · Done")
    assert office.ran == [("BTC", 0.5)] and "DE44" not in await maria.content()


async def test_a_manager_answers_a_workflows_question_in_a_form(office):
    await office.ask(("ship", {"task": "order 7"}))
    await at_desk(office.maria, 1)
    question = card(office.maria, "How shall order 7 be shipped?")
    await press(question, "Add")
    await question.get_by_label("Kilos").first.fill("1.5")
    await question.get_by_label("Kilos").last.fill("3")
    await choose(question, {"Carrier": "Courier", "Leaves On": "2031-05-04", "Insured": "Yes"})
    assert "{" not in await question.inner_text()
    await expect_no_barriers(office.maria)
    await press(question, "Answer")
    await expect(question).to_contain_text("Answered by maria")
    [answer] = await until(lambda: office.ran)
    assert answer.model_dump() == {
        "carrier": "Courier",
        "leaves_on": date(2031, 5, 4),
        "insured": True,
        "note": None,
        "parcels": [{"kilos": 1.5}, {"kilos": 3}],
    }


async def test_a_manager_settles_a_customers_call_that_a_crash_cut(office):
    await go(office.alice, f"?session={await office.crash_in(refund(1))}")
    await expect(office.alice.locator(".call")).to_contain_text("Outcome unknown")
    await expect(button(office.alice, "It took effect")).to_have_count(0)
    await at_desk(office.maria, 1)
    await office.maria.get_by_label("Details, if any").fill("Receipt 7.")
    await press(card(office.maria, "ticket 1"), "It took effect")
    await expect(card(office.maria, "ticket 1")).to_contain_text("It took effect, says maria")
    await expect(office.alice.locator(".call")).to_contain_text("Took effect, says maria")
    await office.alice.locator(".call summary").click()
    await expect(office.alice.locator(".call")).to_contain_text("Receipt 7.")
    assert await office.agent.unsettled() == [] and len(office.ran) == 1


async def test_a_call_settled_in_ones_own_chat_shows_the_answer_and_who_gave_it(office):
    await go(office.omar, f"?session={await office.crash_in(refund(1), who='omar')}")
    await press(office.omar, "It had no effect")
    await expect(office.omar.locator(".call")).to_contain_text("Had no effect, says omar")
    await expect(office.omar.locator("#thread .request")).to_have_count(0)


async def test_the_second_of_two_managers_sees_who_decided_and_how(office):
    await office.ask(refund(1))
    for page in (office.maria, office.omar):
        await at_desk(page, 1)
    await office.omar.route("**/api/desk*", lambda route: route.abort())  # So he does not hear.
    await office.maria.get_by_label("Reason, if you reject").fill("Not ours")
    await press(office.maria, "Reject")
    await expect(card(office.maria, "ticket 1")).to_contain_text("Rejected by maria")
    async with office.omar.expect_response(lambda response: response.status == 409):
        await press(office.omar, "Approve")
    await office.omar.unroute("**/api/desk*")
    await look(office.omar)
    late = "Rejected by maria: Not ours · Yours came too late"
    await expect(card(office.omar, "ticket 1")).to_contain_text(late)
    await expect(button(office.omar, "Approve")).to_have_count(0)
    assert office.ran == []


async def test_each_of_several_gated_calls_shows_its_true_state(office):
    alice, states = office.alice, office.alice.locator(".call:visible .meta")
    await go(alice, f"?session={await office.ask(refund(1), refund(2), refund(3))}")
    reason = card(alice, "ticket 1").get_by_label("Reason")
    await reason.fill("On second thoughts")
    await at_desk(office.maria, 3)
    await press(card(office.maria, "ticket 2"), "Reject")
    await expect(card(office.maria, "ticket 2")).to_contain_text("Rejected by maria")
    await press(card(office.maria, "ticket 3"), "Approve")
    await expect(states).to_have_text(["Rejected by maria", "Approved by maria · Queued"])
    await expect(alice.locator("#thread .request")).to_contain_text(["ticket 1"])
    await expect(reason).to_have_value("On second thoughts")
    await expect(reason).to_be_focused()
    await expect_no_barriers(alice)

    async with office.staffed(approval_ttl=0.5) as other:
        await office.ask(refund(4), refund(5), agent=other)
        await go(alice, f"?session={await office.left_by(other)}")
    await expect(states).to_have_text(["Expired", "Expired"])

    # No server carries on a turn that had its own `deps`, so its log still says that it runs.
    await go(alice, f"?session={await office.crash_in(refund(6), refund(7), deps='own')}")
    await expect(states).to_contain_text(["Outcome unknown", "Queued"])


async def test_a_sub_agents_card_names_it_and_its_task(office):
    office.model.orders["Put ticket 1 right"] = [refund(1)]
    session = await office.ask(("billing", {"task": "Put ticket 1 right"}))
    await go(office.alice, f"?session={session}")
    await at_desk(office.maria, 1)
    for page in (office.alice, office.maria):
        said = "The sub-agent billing asks. Its task: Put ticket 1 right"
        await expect(card(page, "Refund $49.00")).to_contain_text(said)
    await press(office.maria, "Approve")
    await expect(card(office.maria, "Refund $49.00")).to_contain_text("Approved by maria · Done")


async def test_text_focus_and_scroll_stay_while_other_cards_are_decided(office):
    maria = office.maria
    await office.ask(*map(refund, range(8)))
    for page in (maria, office.omar):
        await at_desk(page, 8)
    reason = card(maria, "ticket 6").get_by_label("Reason")
    await reason.fill("I am not sure")
    await button(card(maria, "ticket 5"), "Approve").scroll_into_view_if_needed()
    place = await reason.bounding_box()
    await press(card(maria, "ticket 5"), "Approve")
    await press(card(office.omar, "ticket 0"), "Reject")
    await look(maria)
    await expect(maria.locator("#desk [data-state=closed]")).to_have_count(2)
    await expect(reason).to_have_value("I am not sure")
    await expect(reason).to_be_focused()
    assert await reason.bounding_box() == place
    assert await maria.locator("#desk").evaluate("it => it.scrollTop") > 0


async def test_every_button_is_one_line_and_nothing_overflows(office):
    await office.ask(("transfer", {"token": "B" * 300, "amount": 1}), who="c" * 120)
    await at_desk(office.maria, 1)
    await office.maria.get_by_label("Select all").check()
    for name in ("Edit", "Reject", "Approve", "Reject 1", "Approve 1"):
        box = await button(office.maria, name).bounding_box()
        assert box["width"] >= 44 and (40 if office.size is PHONE else 32) <= box["height"] < 48
    assert await office.maria.locator("#desk").evaluate("e => e.scrollWidth <= e.clientWidth")
    await office.tidy()
    await look(office.maria)
    await expect(card(office.maria, "transfer")).to_contain_text("No longer waiting")


@pytest_asyncio.fixture(loop_scope="module")
async def shop(tmp_path):
    """The example app, whose users sign in with a cookie."""
    app = create_desk(tmp_path, StandIn())
    app.tokens = app.state.database.issue_tokens()
    async with app.state.agent, hosted(app) as app.url:
        app.link = lambda name: f"{app.url}/login?token={app.tokens[name]}"
        yield app


async def test_the_owner_decides_the_managers_refund_and_sees_the_route_refuse_it(office, shop):
    manager, owner = [await office.tab(shop.link(name)) for name in ("manager", "owner")]
    await say(manager, "Refund $60 on ticket 1")
    await expect(card(manager, "Refund $60.00 on ticket 1")).to_contain_text(
        "waits for an approver"
    )
    await go(owner, "chat/#desk")
    await press(owner, "Approve")
    failed = re.compile("Approved by owner · Failed: .*Only 4900 cents are left")
    await expect(card(owner, "Refund $60.00 on ticket 1")).to_contain_text(failed)
    for page in (manager, owner):
        await page.close()


async def test_a_page_says_when_its_user_has_gone_and_stops(office, shop):
    page = await office.tab("about:blank")
    for change in ["another user", "new tokens"] if office.size is DESKTOP else ["sign out"]:
        await page.goto(shop.link("alice"))
        await page.get_by_role("textbox", name="Message").fill("Reply on ticket 3: mine")
        if change == "sign out":
            await page.context.clear_cookies()
        elif change == "new tokens":
            shop.state.database.issue_tokens()
        else:
            await page.context.request.get(shop.link("bob"), max_redirects=0)
        with suppress(Error):  # The page may have found out by itself, and be on its way.
            await (page.evaluate("send.click()") if change == "another user" else look(page))
        await expect(page.get_by_text("You were signed out, or someone else")).to_be_visible()
        await expect(page.get_by_role("textbox")).to_have_count(0)
        assert await shop.state.agent.sessions() == []
        await page.evaluate("sessionStorage.clear()")  # Or her message goes once she is back.
    await expect_no_barriers(page)
    await page.close()
