"""Agno, with no database. Telemetry is on by default and is turned off."""

from collections.abc import Callable

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent, RunErrorEvent
from workload import MAX_STEPS, Tool


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.model = OpenAIChat(id=model, base_url=base_url, api_key="none", max_retries=0)
        self.client = self.model.get_async_client()  # The model keeps and reuses it.

    def build(self, tools: list[Tool]) -> Agent:
        return Agent(
            model=self.model, tools=list(tools), tool_call_limit=MAX_STEPS, telemetry=False
        )

    async def run(self, agent: Agent, prompt: str, on_text: Callable[[str], None]) -> str:
        text: list[str] = []
        async for event in agent.arun(prompt, stream=True):
            if isinstance(event, RunContentEvent) and event.content:
                text.append(event.content)
                on_text(event.content)
            elif isinstance(event, RunErrorEvent):
                raise RuntimeError(event.content)
        return "".join(text)

    async def aclose(self) -> None:
        await self.client.close()
