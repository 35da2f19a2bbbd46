"""Pydantic AI. Instrumentation is off by default."""

from collections.abc import Callable

from openai import AsyncOpenAI
from pydantic_ai import Agent, AgentRunResultEvent, UsageLimits
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from workload import MAX_STEPS, Tool

LIMITS = UsageLimits(request_limit=MAX_STEPS)


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.client = AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0)
        self.model = OpenAIChatModel(model, provider=OpenAIProvider(openai_client=self.client))

    def build(self, tools: list[Tool]) -> Agent:
        return Agent(self.model, tools=tools, name="bench")

    async def run(self, agent: Agent, prompt: str, on_text: Callable[[str], None]) -> str:
        output = ""
        async with agent.run_stream_events(prompt, usage_limits=LIMITS) as events:
            async for event in events:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    on_text(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    on_text(event.part.content)
                elif isinstance(event, AgentRunResultEvent):
                    output = event.result.output
        return output

    async def aclose(self) -> None:
        await self.client.close()
