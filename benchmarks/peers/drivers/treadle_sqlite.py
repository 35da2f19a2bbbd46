"""Treadle with each run in a new session on SQLite, and every tool treated as a side effect."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from workload import MAX_STEPS, Tool

from treadle import Agent, Model, TextDelta, open_store


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.model = Model(model, base_url=base_url, api_key="none", context_window=1_000_000)
        self.folder = TemporaryDirectory()
        self.store = open_store(Path(self.folder.name, "sessions.db"))
        self.sessions = map(str, count())

    def build(self, tools: list[Tool]) -> Agent:
        return Agent(self.model, tools=tools, max_steps=MAX_STEPS, store=self.store)

    async def run(self, agent: Agent, prompt: str, on_text: Callable[[str], None]) -> str:
        async with agent.stream(prompt, session=next(self.sessions)) as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    on_text(event.text)
        return run.result.text

    async def aclose(self) -> None:
        await self.model.aclose()
        await self.store.aclose()
        self.folder.cleanup()
