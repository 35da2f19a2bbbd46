"""LangChain's create_agent (LangGraph), with no checkpointer. LangSmith is off by default."""

from collections.abc import Callable
from typing import Any

from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI
from pydantic import SecretStr
from workload import MAX_STEPS, Tool


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.model = ChatOpenAI(
            model=model,
            base_url=base_url,
            api_key=SecretStr("none"),
            max_retries=0,
            use_responses_api=False,
        )

    def build(self, tools: list[Tool]) -> Any:
        return create_agent(self.model, tools)

    async def run(self, agent: Any, prompt: str, on_text: Callable[[str], None]) -> str:
        text: list[str] = []
        async for message, _ in agent.astream(
            {"messages": [{"role": "user", "content": prompt}]},
            {"recursion_limit": 2 * MAX_STEPS},
            stream_mode="messages",
        ):
            content = message.content
            if isinstance(message, AIMessageChunk) and isinstance(content, str) and content:
                text.append(content)
                on_text(content)
        return "".join(text)

    async def aclose(self) -> None:
        """Nothing to close: langchain-openai shares one HTTP client across the process."""
