import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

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


async def say(page, text):
    await page.get_by_role("textbox", name="Message").fill(text)
    await page.get_by_role("button", name="Send", exact=True).click()
