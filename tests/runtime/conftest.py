import asyncio

import pytest

from tests.support.server import Server
from treadle import Agent, Context, tool


@pytest.fixture
async def server():
    async with Server(default="Done.") as running:
        yield running
    assert running.refused == [] or running.window or not running.images


@pytest.fixture
async def make_agent(server, tmp_path):
    """Agents on one SQLite file. Each has a store of its own, as another process would."""
    agents = []

    def make(*script, protocol="openai-chat", **options):
        server.script.extend(script)
        options.setdefault("store", tmp_path / "sessions.db")
        agents.append(Agent(options.pop("model", None) or server.model(protocol), **options))
        return agents[-1]

    yield make
    for agent in agents:
        await agent.aclose(grace=0)


class Bank:
    """A system with side effects. `refund` blocks after its effect while `open` is clear."""

    def __init__(self):
        self.refunds = []
        self.keys = []
        self.entered = asyncio.Event()
        self.open = asyncio.Event()
        self.open.set()

    def refund(self, **facts):
        async def refund(order: str, context: Context, cents: int = 100) -> str:
            self.refunds.append(order)
            self.keys.append(context.idempotency_key)
            self.entered.set()
            await self.open.wait()
            return f"refunded {order}"

        return tool(refund, **facts)


@pytest.fixture
def bank():
    return Bank()
