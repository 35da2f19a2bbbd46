"""Treadle's runs. Each function sets a path up, yields the work to time, and cleans up."""

import sys
from contextlib import asynccontextmanager
from itertools import count

from benchmarks.paths.workload import FOUND, Invoice, Job, Plan, prose
from treadle import Agent, Compacted, Image, Model, Principal, TextDelta, tool

ALICE = Principal("alice", ["tools:*"])
MCP_SERVER = f"""
from mcp.server.mcpserver import MCPServer

server = MCPServer("shop")

@server.tool()
def find(query: str, limit: int) -> str:
    return {FOUND!r} + query * 8

server.run()
"""


def agent_for(place, job, window=None, **options):
    model = Model(
        job.model,
        protocol=job.protocol,
        base_url=place.base_url(job),
        api_key="none",
        stream=job.stream,
        context_window=window,
    )
    options.setdefault("tools", job.functions())
    return Agent(model, store=place.store(job.store), **options)


@asynccontextmanager
async def driver(place, job):
    """The counterpart of the drivers in peers.py."""
    images = [Image(data, "image/png") for data in job.images()]
    prompt = [job.plan.prompt, *images] if images else job.plan.prompt
    async with agent_for(place, job, **{"output": Invoice} if job.plan.rows else {}) as agent:

        async def whole(session):
            return (await agent.run(prompt, session=session)).output

        async def streamed(session):
            async with agent.stream(prompt, session=session) as run:
                texts = [event.text async for event in run if isinstance(event, TextDelta)]
            return "".join(texts)

        def blocking(session):
            return agent.run_sync(prompt, session=session).output

        yield blocking if job.run_sync else streamed if job.stream else whole


def following(agent, plan, **options):
    async def work():
        plan.check((await agent.run(plan.prompt, **options)).output)

    return work


@asynccontextmanager
async def strategy(place, size, name, grown):
    plan = Plan(steps=size, markup=name)
    if grown == "text":
        plan = Plan(steps=1, markup=name, arguments={"query": prose(size)}, answer=size)
    async with agent_for(place, Job(), strategy=name) as agent:

        async def work():
            async with agent.stream(plan.prompt) as run:
                texts = [event.text async for event in run if isinstance(event, TextDelta)]
            plan.check("".join(texts).strip())

        yield work


@asynccontextmanager
async def principal(place, size):
    """Every other tool is granted, by name, and each run is for another user."""
    scopes, users = [f"tool:find_{number}" for number in range(0, size, 2)], count()
    async with agent_for(place, Job(tools=size, stream=False)) as agent:
        yield lambda: following(agent, Plan(), principal=Principal(f"u{next(users)}", scopes))()


@asynccontextmanager
async def first_run(place, size):
    """An agent that is built for one request, from functions that were never seen."""

    async def work():
        async with agent_for(place, Job(tools=size, stream=False)) as agent:
            await following(agent, Plan(steps=1))()

    yield work


@asynccontextmanager
async def approval(place, size):
    job, sessions = Job(Plan(steps=size), store="sqlite"), map(str, count())
    gated = [tool(approval=True)(function) for function in job.functions()]
    async with agent_for(place, job, tools=gated) as agent:

        async def work():
            session = agent.session(next(sessions))
            result = await session.run(job.plan.prompt)
            for _ in range(size):
                result = await session.approve(result.pending[0].id)
            job.plan.check(result.output)

        yield work


@asynccontextmanager
async def sub_agents(place, size):
    task = Plan(steps=1)
    plan = Plan(steps=size, tool="clerk", arguments={"task": task.prompt}, expect=task.text)
    async with (
        agent_for(place, Job(), name="clerk", description="Searches the orders.") as clerk,
        agent_for(place, Job(), tools=[clerk]) as lead,
    ):
        yield following(lead, plan)


@asynccontextmanager
async def compaction(place, size):
    """A window of 8,000 tokens, which a dozen results fill."""
    plan = Plan(steps=max(size, 20))
    async with agent_for(place, Job(result=2000), window=8000, max_steps=plan.steps * 2) as agent:

        async def work():
            async with agent.stream(plan.prompt) as run:
                assert [event async for event in run if isinstance(event, Compacted)]
            plan.check(run.result.output)

        yield work


@asynccontextmanager
async def shell(place, size):
    """The commands' own processes count too."""
    from treadle.plugins import Shell

    plan = Plan(steps=size, tool="bash", arguments={"command": "seq 500"}, expect="499\n500")
    options = {"plugins": [Shell(place.folder)], "approver": lambda request: True}
    async with agent_for(place, Job(), **options) as agent:
        yield following(agent, plan)


def shop():
    from fastapi import FastAPI

    from treadle.routes import expose

    app = FastAPI()

    @app.get("/orders")
    @expose("find_0")
    async def find(query: str, limit: int) -> Invoice:
        """Search the orders."""
        return Invoice(lines=[{"sku": FOUND, "cents": n, "note": query} for n in range(limit)])

    return app


@asynccontextmanager
async def routes(place, size):
    from treadle.routes import route_tools

    async with agent_for(place, Job(), tools=route_tools(shop()), scopes=["tools:*"]) as agent:
        yield following(agent, Plan(steps=size), principal=ALICE)


@asynccontextmanager
async def mcp_client(place, size):
    from treadle.plugins import MCP

    servers = MCP({"shop": {"command": sys.executable, "args": ["-c", MCP_SERVER]}})
    async with agent_for(place, Job(), plugins=[servers]) as agent:
        yield following(agent, Plan(steps=size, tool="shop.find"))
