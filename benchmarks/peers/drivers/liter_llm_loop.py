"""A hand-written loop on liter-llm, a client in Rust, with hand-written tool schemas."""

import json
from collections.abc import Callable
from typing import Any

from liter_llm import create_client
from liter_llm._internal_bindings import ChatCompletionRequest  # The one that the client takes.
from workload import MAX_STEPS, Tool, tool_schema

Agent = tuple[dict[str, Tool], list[Any]]


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.client = create_client("none", base_url=base_url, max_retries=0)
        self.model = model

    def build(self, tools: list[Tool]) -> Agent:
        return {tool.__name__: tool for tool in tools}, [tool_schema(tool) for tool in tools]

    async def run(self, agent: Agent, prompt: str, on_text: Callable[[str], None]) -> str:
        tools, schemas = agent
        messages: list[Any] = [{"role": "user", "content": prompt}]
        for _ in range(MAX_STEPS):
            text: list[str] = []
            calls: list[tuple[str, str, list[str]]] = []  # id, name, argument fragments
            body = json.dumps({"model": self.model, "messages": messages, "tools": schemas})
            async for chunk in self.client.chat_stream(ChatCompletionRequest.from_json(body)):
                for choice in chunk.choices:
                    if content := choice.delta.content:
                        text.append(content)
                        on_text(content)
                    for call in choice.delta.tool_calls or ():
                        if call.id:
                            calls.append((call.id, call.function.name or "", []))
                        calls[call.index][2].append(call.function.arguments or "")
            if not calls:
                return "".join(text)
            functions = {id: {"name": name, "arguments": "".join(args)} for id, name, args in calls}
            sent = [{"id": id, "type": "function", "function": f} for id, f in functions.items()]
            messages.append({"role": "assistant", "tool_calls": sent})
            for id, function in functions.items():
                result = await tools[function["name"]](**json.loads(function["arguments"]))
                messages.append({"role": "tool", "tool_call_id": id, "content": result})
        raise RuntimeError("too many steps")

    async def aclose(self) -> None:
        pass
