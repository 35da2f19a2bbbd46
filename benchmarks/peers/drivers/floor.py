"""The floor: aiohttp + msgspec, with no validation, retries, events or schema derivation."""

from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
from workload import MAX_STEPS, Tool, tool_schema


class FunctionDelta(msgspec.Struct):
    name: str = ""
    arguments: str = ""


class CallDelta(msgspec.Struct):
    index: int
    function: FunctionDelta
    id: str = ""


class Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: tuple[CallDelta, ...] = ()


class Choice(msgspec.Struct):
    delta: Delta


class Chunk(msgspec.Struct):
    choices: list[Choice]


Agent = tuple[dict[str, Tool], msgspec.Raw]
Call = tuple[str, str, list[str]]  # id, name, argument fragments
decode_chunk = msgspec.json.Decoder(Chunk).decode
encode = msgspec.json.encode
bytes(4 << 20)  # Spares each read of a socket three system calls, as models/http/pool.py does.


class Driver:
    def __init__(self, base_url: str, model: str) -> None:
        self.url = f"{base_url}/chat/completions"
        self.body = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=1000),
            headers={"Authorization": "Bearer none", "Content-Type": "application/json"},
            raise_for_status=True,
        )

    def build(self, tools: list[Tool]) -> Agent:
        schemas = msgspec.Raw(encode([tool_schema(tool) for tool in tools]))
        return {tool.__name__: tool for tool in tools}, schemas

    async def run(self, agent: Agent, prompt: str, on_text: Callable[[str], None]) -> str:
        tools, schemas = agent
        history: list[msgspec.Raw] = []

        def add(**message: Any) -> None:  # Each message is encoded once.
            history.append(msgspec.Raw(encode(message)))

        add(role="user", content=prompt)
        for _ in range(MAX_STEPS):
            body = encode({**self.body, "tools": schemas, "messages": history})
            text, calls = await self.complete(body, on_text)
            if not calls:
                return text
            functions = {id: {"name": name, "arguments": "".join(args)} for id, name, args in calls}
            sent = [{"id": id, "type": "function", "function": f} for id, f in functions.items()]
            add(role="assistant", tool_calls=sent)
            for id, function in functions.items():
                result = await tools[function["name"]](**msgspec.json.decode(function["arguments"]))
                add(role="tool", tool_call_id=id, content=result)
        raise RuntimeError("too many steps")

    async def complete(self, body: bytes, on_text: Callable[[str], None]) -> tuple[str, list[Call]]:
        text: list[str] = []
        calls: list[Call] = []
        rest = b""
        async with self.http.post(self.url, data=body) as response:
            async for data in response.content.iter_any():
                *events, rest = (rest + data).split(b"\n\n")
                for event in events:
                    if event == b"data: [DONE]":
                        continue
                    for choice in decode_chunk(event[6:]).choices:
                        if content := choice.delta.content:
                            text.append(content)
                            on_text(content)
                        for call in choice.delta.tool_calls:
                            if call.id:
                                calls.append((call.id, call.function.name, []))
                            calls[call.index][2].append(call.function.arguments)
        return "".join(text), calls

    async def aclose(self) -> None:
        await self.http.close()
