import pytest
from fastapi import FastAPI
from httpx import ASGITransport, AsyncClient

from treadle import Agent, Pending, ScriptedModel, tool
from treadle.testing import tool_call


@pytest.mark.parametrize("response_model", [None, dict, dict[str, list[Pending]]])
async def test_a_route_of_your_own_can_return_open_requests(response_model):
    @tool(approval=True)
    def refund(cents: int): ...

    agent = Agent(ScriptedModel(tool_call(refund, cents=5)), tools=[refund], store="memory")
    app = FastAPI()

    @app.post("/ask", response_model=response_model)
    async def ask():
        return {"pending": (await agent.run("Refund it", session="alice")).pending}

    async with AsyncClient(transport=ASGITransport(app), base_url="http://localhost") as client:
        (request,) = (await client.post("/ask")).json()["pending"]
    assert (request["kind"], request["arguments"]) == ("approval", {"cents": 5})
