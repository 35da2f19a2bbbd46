"""ferrant, whose loop is in Rust. It takes only sync tools, and stops a run at ten steps."""

from collections.abc import Callable
from typing import Any

from ferrant import Agent
from ferrant import Tool as FerrantTool
from workload import Tool, tool_schema


def blocking(tool: Tool) -> Callable[[dict[str, Any]], str]:
    """The workload's tools never wait, so one step of the coroutine runs the whole of it."""

    def call(arguments: dict[str, Any]) -> str:
        try:
            tool(**arguments).send(None)
        except StopIteration as done:
            return done.value
        raise RuntimeError("The tool waited.")

    return call


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.base_url, self.model = base_url, model

    def build(self, tools: list[Tool]) -> list[FerrantTool]:
        """Only the tools, so `construct` understates what building an agent costs."""
        declared = []
        for tool in tools:
            name, description, schema = tool_schema(tool)["function"].values()
            declared.append(FerrantTool(name, description, schema, blocking(tool)))
        return declared

    async def run(self, tools: Any, prompt: str, on_text: Callable[[str], None]) -> str:
        # An agent keeps its conversation, so each new conversation needs one.
        agent = Agent.openai(self.model, "none", base_url=self.base_url, tools=tools)

        def on_event(event: dict[str, Any]) -> None:
            if event["type"] == "content_delta":
                on_text(event["delta"])

        return (await agent.run_stream(prompt, on_event))["content"]

    async def aclose(self) -> None:
        pass
