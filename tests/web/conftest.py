import pytest

from tests.web.browsing import chromium, tab
from tests.web.hosting import Puppet, sites
from treadle import ProxyTool, tool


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
    async with sites(model, tools, tmp_path / "chats.db") as start:
        yield start


@pytest.fixture
async def page():
    async with chromium() as browser, tab(browser) as opened:
        yield opened
