"""Strands Agents. Nothing is exported unless an exporter is set up, and none is.

A Strands agent is one conversation and refuses concurrent calls. Idle agents are reused
with their history cleared; a concurrent run makes another from the same model and tools.
"""

from collections.abc import Callable
from typing import Any

from openai import AsyncOpenAI
from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models.openai import OpenAIModel
from workload import Tool

Pool = tuple[list[Any], list[Agent]]  # tools, idle agents


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        # Without a client of our own, Strands makes a new one for each request.
        self.client = AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0)
        self.model = OpenAIModel(client=self.client, model_id=model)

    def build(self, tools: list[Tool]) -> Pool:
        wrapped = [tool(function) for function in tools]
        return wrapped, [self.new_agent(wrapped)]

    def new_agent(self, tools: list[Any]) -> Agent:
        return Agent(
            model=self.model,
            tools=tools,
            callback_handler=None,  # The default prints each delta.
            conversation_manager=NullConversationManager(),  # The default drops old messages.
            retry_strategy=None,
        )

    async def run(self, pool: Pool, prompt: str, on_text: Callable[[str], None]) -> str:
        tools, idle = pool
        agent = idle.pop() if idle else self.new_agent(tools)
        output = ""
        async for event in agent.stream_async(prompt):
            if "data" in event:
                on_text(event["data"])
            elif "result" in event:
                output = event["result"].message["content"][0]["text"]
        agent.messages.clear()
        idle.append(agent)
        return output

    async def aclose(self) -> None:
        await self.client.close()
