import pytest

from tests.plugins.mcp.peers import Journal, Site
from tests.support.server import Server
from treadle import Agent
from treadle.plugins import MCP


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
async def site(journal):
    site = Site(journal)
    await site.start()
    yield site
    await site.stop()


@pytest.fixture(params=["stdio", "http"])
def entry(request, journal, site):
    return journal.stdio() if request.param == "stdio" else site.url


@pytest.fixture
async def model():
    async with Server(default="Done.") as running:
        yield running
    assert running.refused == []


@pytest.fixture
async def connect(model, site):
    """An agent with one MCP plugin. It closes while `site` still answers."""
    agents = []

    def connect(servers, *script, **options):
        model.script.extend(script)
        agents.append(Agent(model.model(), plugins=[MCP(servers, **options)], store="memory"))
        return agents[-1]

    yield connect
    for agent in agents:
        await agent.aclose(grace=0)
