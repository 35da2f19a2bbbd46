"""Treadle on its public API. Only the step limit and the context window are not defaults."""

from collections.abc import Callable

from workload import MAX_STEPS, Tool

from treadle import Agent, Model, TextDelta


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.model = Model(model, base_url=base_url, api_key="none", context_window=1_000_000)

    def build(self, tools: list[Tool]) -> Agent:
        return Agent(self.model, tools=tools, max_steps=MAX_STEPS)

    async def run(self, agent: Agent, prompt: str, on_text: Callable[[str], None]) -> str:
        async with agent.stream(prompt) as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    on_text(event.text)
        return run.result.text

    async def aclose(self) -> None:
        await self.model.aclose()
