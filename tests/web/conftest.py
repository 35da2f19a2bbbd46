from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from tests.web.browsing import chromium
from tests.web.hosting import Puppet, User, by_bearer, hosted
from treadle import Agent, ProxyTool, tool
from treadle.web import create_app


@pytest.fixture
def model():
    return Puppet()


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def tools(refunds):
    @tool(read_only=True)
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @tool(approval=True, redact=["note"])
    def refund(cents: int, note: str = "") -> str:
        """Send money back."""
        refunds.append(cents)
        return "Refunded."

    return [add, refund, ProxyTool("locate", "Where the user is.", {}, read_only=True)]


@pytest.fixture
async def serve(model, tools, tmp_path):
    """Starts an app on a port. Several share one store, as replicas do."""

    async def start(agent=None, **options):
        settings = {"tools": tools, "store": tmp_path / "chats.db", "model": model, **(agent or {})}
        served = Agent(instructions="The secret system prompt.", **settings)
        stack.push_async_callback(served.aclose, 0)
        options.setdefault("can_approve", lambda user, request: user.id == request.principal)
        app = create_app(served, authenticate=options.pop("authenticate", by_bearer), **options)
        url = await stack.enter_async_context(hosted(app))
        users = {n: await stack.enter_async_context(User(url, n)) for n in ("alice", "bob", "")}
        return SimpleNamespace(agent=served, app=app, url=url, nobody=users.pop(""), **users)

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def page():
    """A tab in Chromium. A script error or a breach of the page's policy fails the test."""
    problems = []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            problems.append(message.text)

    expect.set_options(timeout=30_000)
    async with chromium() as browser:
        context = await browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.on("console", on_console)
        context.on("weberror", lambda error: problems.append(error.error))
        yield await context.new_page()
    assert problems == []
