"""OpenAI Agents SDK, on Chat Completions. Trace export is on by default and is turned off."""

from collections.abc import Callable

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from workload import MAX_STEPS, Tool

set_tracing_disabled(True)


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.client = AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0)
        self.model = OpenAIChatCompletionsModel(model, self.client)

    def build(self, tools: list[Tool]) -> Agent:
        return Agent(name="bench", model=self.model, tools=[function_tool(t) for t in tools])

    async def run(self, agent: Agent, prompt: str, on_text: Callable[[str], None]) -> str:
        result = Runner.run_streamed(agent, prompt, max_turns=MAX_STEPS)
        async for event in result.stream_events():
            raw = event.type == "raw_response_event"
            if raw and event.data.type == "response.output_text.delta":
                on_text(event.data.delta)
        return str(result.final_output)

    async def aclose(self) -> None:
        await self.client.close()
