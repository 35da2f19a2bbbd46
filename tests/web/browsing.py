import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.support.node import node_modules

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def chromium():
    """The system's Chromium, able to reach only loopback."""
    async with async_playwright() as playwright:
        program = shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        yield browser
        await browser.close()


@asynccontextmanager
async def tab(browser):
    """A tab with storage of its own. A script error or a breach of the page's policy fails."""
    problems = []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            problems.append(message.text)

    expect.set_options(timeout=30_000)
    async with await browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as own:
        own.on("console", on_console)
        own.on("weberror", lambda error: problems.append(error.error))
        yield await own.new_page()
    assert problems == []


async def barriers(page):
    """The serious and critical findings of axe-core, on the page as it is now."""
    if not await page.evaluate("'axe' in window"):
        await page.evaluate((node_modules() / "axe-core/axe.min.js").read_text())
    found = await page.evaluate("axe.run({ resultTypes: ['violations'], preload: false })")
    return [
        (rule["id"], node["target"], node["failureSummary"])
        for rule in found["violations"]
        for node in rule["nodes"]
        if node["impact"] in ("serious", "critical")
    ]


async def say(page, text):
    await page.get_by_role("textbox", name="Message").fill(text)
    await page.get_by_role("button", name="Send", exact=True).click()
