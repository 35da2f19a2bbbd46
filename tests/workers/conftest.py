import asyncio
import uuid

import pytest

from tests.support.server import Server
from treadle import Agent, tool


@pytest.fixture
async def server():
    async with Server(default="Done.") as running:
        yield running
    assert running.refused == []


class Warehouse:
    """Each call blocks after its effect while `open` is clear."""

    def __init__(self):
        self.shipped = []
        self.entered = asyncio.Event()
        self.open = asyncio.Event()
        self.open.set()

    def tools(self):
        async def act(order: str) -> str:
            self.shipped.append(order)
            self.entered.set()
            await self.open.wait()
            return f"did {order}"

        return [tool(act, name="ship"), tool(act, name="refund", approval=True)]


@pytest.fixture
def warehouse():
    return Warehouse()


@pytest.fixture
def name():
    """The agent's name, which keeps its work apart on a shared Temporal server."""
    return f"desk-{uuid.uuid4().hex}"


@pytest.fixture
async def make_agent(server, warehouse, name, tmp_path):
    """Agents on one SQLite file. Each has a store of its own, as another process would."""
    agents = []

    def make(dispatcher, **options):
        defaults = {"store": tmp_path / "sessions.db", "tools": warehouse.tools(), "name": name}
        agents.append(Agent(server.model(), dispatcher=dispatcher, **defaults | options))
        return agents[-1]

    yield make
    for agent in agents:
        await agent.aclose(grace=0)
