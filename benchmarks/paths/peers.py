"""The peers' drivers. Each yields a function that runs one turn and returns its output."""

from base64 import b64encode
from contextlib import asynccontextmanager

from benchmarks.paths.workload import Invoice

KEY = {"api_key": "none"}


class Unsupported(Exception):
    """The peer has nothing built in for this job."""


def choose(job, blocking, streamed, whole):
    return blocking if job.run_sync else streamed if job.stream else whole


@asynccontextmanager
async def agno(place, job):
    from agno.agent import Agent
    from agno.db.in_memory import InMemoryDb
    from agno.db.sqlite import SqliteDb
    from agno.media import Image
    from agno.models.anthropic import Claude
    from agno.models.google import Gemini
    from agno.models.openai import OpenAIChat, OpenAIResponses
    from agno.run.agent import RunContentEvent

    url = place.base_url(job)
    root = {"base_url": url.removesuffix("/v1")}
    model = {
        "openai-chat": lambda: OpenAIChat(job.model, base_url=url, **KEY),
        "openai-responses": lambda: OpenAIResponses(job.model, base_url=url, **KEY),
        "anthropic": lambda: Claude(job.model, client_params=root, **KEY),
        "gemini": lambda: Gemini(job.model, client_params={"http_options": root}, **KEY),
    }[job.protocol]()
    stores = {
        None: lambda: None,
        "memory": InMemoryDb,
        "sqlite": lambda: SqliteDb(db_file=place.store("sqlite")),
    }
    if job.store not in stores:
        raise Unsupported
    agent = Agent(
        model=model,
        tools=job.functions(),
        output_schema=Invoice if job.plan.rows else None,
        db=stores[job.store](),
        add_history_to_context=bool(job.store),
        num_history_runs=job.turns,  # By default it forgets all but three.
        telemetry=False,
    )
    prompt, images = job.plan.prompt, [Image(content=data, format="png") for data in job.images()]

    async def whole(session):
        return (await agent.arun(prompt, images=images, session_id=session)).content

    async def streamed(session):
        events = agent.arun(prompt, stream=True, session_id=session)
        return "".join([e.content or "" async for e in events if isinstance(e, RunContentEvent)])

    yield choose(job, lambda session: agent.run(prompt).content, streamed, whole)


@asynccontextmanager
async def pydantic_ai(place, job):
    from pydantic_ai import Agent, AgentRunResultEvent, BinaryContent, NativeOutput, UsageLimits
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.google import GoogleProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if job.store not in (None, "memory"):
        raise Unsupported
    url = place.base_url(job)
    kind, provider, base_url = {
        "openai-chat": (OpenAIChatModel, OpenAIProvider, url),
        "openai-responses": (OpenAIResponsesModel, OpenAIProvider, url),
        "anthropic": (AnthropicModel, AnthropicProvider, url.removesuffix("/v1")),
        "gemini": (GoogleModel, GoogleProvider, url.removesuffix("/v1")),
    }[job.protocol]
    agent = Agent(
        kind(job.model, provider=provider(base_url=base_url, **KEY)),
        tools=job.functions(),
        output_type=NativeOutput(Invoice) if job.plan.rows else str,
        name="bench",
    )
    images = [BinaryContent(data, media_type="image/png") for data in job.images()]
    prompt = [job.plan.prompt, *images] if images else job.plan.prompt
    limits, histories = {"usage_limits": UsageLimits(request_limit=100)}, {}

    async def whole(session):
        return (await agent.run(prompt, **limits)).output

    async def streamed(session):
        history = histories.get(session)
        async with agent.run_stream_events(prompt, message_history=history, **limits) as events:
            (result,) = [e.result async for e in events if isinstance(e, AgentRunResultEvent)]
        if session:
            histories[session] = result.all_messages()
        return result.output

    yield choose(job, lambda session: agent.run_sync(prompt, **limits).output, streamed, whole)


@asynccontextmanager
async def openai_agents(place, job):
    import agents
    from openai import AsyncOpenAI

    kinds = {
        "openai-chat": agents.OpenAIChatCompletionsModel,
        "openai-responses": agents.OpenAIResponsesModel,
    }
    if job.protocol not in kinds or job.store not in (None, "memory", "sqlite"):
        raise Unsupported
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="bench",
        model=kinds[job.protocol](job.model, AsyncOpenAI(base_url=place.base_url(job), **KEY)),
        tools=[agents.function_tool(function) for function in job.functions()],
        output_type=Invoice if job.plan.rows else None,
    )
    images = job.images()

    def prompt():
        """It takes images as URLs, where the others take bytes."""
        urls = (f"data:image/png;base64,{b64encode(data).decode()}" for data in images)
        content = [{"type": "input_image", "image_url": url} for url in urls]
        text = {"type": "input_text", "text": job.plan.prompt}
        return [{"role": "user", "content": [text, *content]}] if images else job.plan.prompt

    path, sessions = place.store("sqlite") if job.store == "sqlite" else ":memory:", {}

    async def whole(session):
        return (await agents.Runner.run(agent, prompt(), max_turns=100)).final_output

    async def streamed(session):
        if session and session not in sessions:
            sessions[session] = agents.SQLiteSession(session, path)
        run = agents.Runner.run_streamed(
            agent, prompt(), max_turns=100, session=sessions.get(session)
        )
        async for _ in run.stream_events():
            pass
        return run.final_output

    def blocking(session):
        return agents.Runner.run_sync(agent, prompt(), max_turns=100).final_output

    yield choose(job, blocking, streamed, whole)
    for session in sessions.values():
        session.close()


PEERS = {"agno": agno, "pydantic-ai": pydantic_ai, "openai-agents": openai_agents}
