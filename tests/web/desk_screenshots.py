"""Draws the desk in both themes, at both widths: `python -m tests.web.desk_screenshots FOLDER`."""

import asyncio
import sys
from pathlib import Path

from playwright.async_api import expect

from tests.web.browsing import chromium
from tests.web.office import DESKTOP, PHONE, go, office_in, refund


async def draw(office, prefix):
    maria = office.maria

    async def shoot(name, page=maria):
        for scheme in ("dark", "light"):
            await page.emulate_media(color_scheme=scheme)
            await page.screenshot(path=f"{prefix}-{name}-{scheme}.png", animations="disabled")

    def press(title, name):
        card = maria.locator("#desk .request", has_text=title)
        return card.get_by_role("button", name=name, exact=True).click()

    await office.ask(refund(7, 12_000), who="bob")
    office.model.orders["Refund the duplicate charge"] = [refund(1)]
    session = await office.ask(("billing", {"task": "Refund the duplicate charge"}))
    await office.crash_in(refund(3, 1800), who="carol")
    await office.ask(("transfer", {"token": "BTC", "amount": 0.25, "memo": "May"}), who="bob")
    await office.ask(("ship", {"task": "order 1042"}), who="carol")
    await expect(maria.locator("#inbox-count")).to_have_text("5")
    await shoot("first")
    await go(maria, "#desk")
    await press("ticket 7", "Approve")
    await maria.get_by_text("Failed").wait_for()
    await shoot("queue")
    await press("transfer", "Edit")
    await maria.get_by_label("Select transfer").check()
    await maria.get_by_label("memo").scroll_into_view_if_needed()
    await shoot("edit")
    await press("transfer", "Approve with changes")
    await maria.get_by_role("button", name="Answer").scroll_into_view_if_needed()
    await shoot("question")
    await maria.get_by_role("button", name="History").click()
    await shoot("history")
    await go(office.alice, f"?session={session}")
    await office.alice.locator("#thread .request").wait_for()
    await shoot("customer", office.alice)
    await go(office.alice, f"?session={await office.ask(refund(2), refund(4), refund(5))}")
    for request, approved in zip((await office.agent.pending())[-2:], (False, True), strict=True):
        await office.agent.session(request.session).decide(request.id, approved, by="maria")
    await office.alice.get_by_text("Approved by maria").wait_for()
    await shoot("calls", office.alice)
    await maria.evaluate("localStorage.clear(), dispatchEvent(new Event('storage'))")
    await maria.get_by_role("button", name="Continue").wait_for()
    await shoot("stopped")


async def main(folder):
    async with chromium() as browser:
        for name, size in {"desktop": DESKTOP | {"height": 900}, "phone": PHONE}.items():
            async with office_in(browser, size) as office:
                await draw(office, folder / name)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
