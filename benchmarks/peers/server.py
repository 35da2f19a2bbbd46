"""A scripted, stateless OpenAI Chat Completions server on 127.0.0.1.

The model name is the script (see `workload.Script`) and the number of tool results in
the request is the position in it. A request whose history is not exactly what the
script has produced so far gets a 400. Prints its port on the first line of stdout.
"""

import argparse
import asyncio
import socket
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from workload import Script, tool_result

FRAGMENT = 20  # Bytes of tool arguments per event.
USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}


class Arguments(msgspec.Struct):
    text: str
    step: int
    size: int


class Function(msgspec.Struct):
    name: str
    arguments: str


class ToolCall(msgspec.Struct):
    id: str
    function: Function


class Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None

    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.get("text", "") for part in self.content)
        return self.content or ""


class Request(msgspec.Struct):
    model: str
    messages: list[Message]
    tools: list[msgspec.Raw] = []
    stream: bool = False


class Step(NamedTuple):
    id: str
    name: str
    arguments: Arguments
    result: str


decode_request = msgspec.json.Decoder(Request).decode
decode_arguments = msgspec.json.Decoder(Arguments).decode
encode = msgspec.json.encode


@lru_cache(maxsize=64)
def plan(model: str) -> tuple[Script, list[Step]]:
    script = Script.parse(model)
    text = "the quick brown fox jumps over it"
    if script.bigargs:
        text = (text * (script.bigargs // len(text) + 1))[: script.bigargs]
    steps = []
    for i in range(script.steps):
        name = f"tool_{i % script.tools}"
        result = tool_result(name, text, i, script.pad)
        steps.append(Step(f"call_{i:024d}", name, Arguments(text, i, script.pad), result))
    return script, steps


def verify(request: Request) -> int:
    """Check the whole history and return how many steps are done."""
    script, steps = plan(request.model)
    if len(request.tools) != script.tools:
        raise ValueError(f"expected {script.tools} tools, got {len(request.tools)}")
    calls = [call for message in request.messages for call in message.tool_calls or ()]
    results = [message for message in request.messages if message.role == "tool"]
    if len(calls) != len(results) or len(results) > len(steps):
        raise ValueError(f"{len(calls)} calls and {len(results)} results for {len(steps)} steps")
    for step, call, result in zip(steps, calls, results, strict=False):
        sent = (call.id, call.function.name, decode_arguments(call.function.arguments))
        if sent != (step.id, step.name, step.arguments):
            raise ValueError(f"wrong tool call for {step.id}")
        if (result.tool_call_id, result.text()) != (step.id, step.result):
            raise ValueError(f"wrong result for {step.id}: {result.text()[:200]!r}")
    return len(results)


def envelope(model: str, done: int, kind: str, **fields: object) -> bytes:
    head = {"id": f"chatcmpl-{done:029d}", "object": kind, "created": 1700000000, "model": model}
    return encode(head | fields)


def call_json(step: Step, arguments: str) -> dict[str, object]:
    function = {"name": step.name, "arguments": arguments}
    return {"id": step.id, "type": "function", "function": function}


@lru_cache(maxsize=1024)
def whole_reply(model: str, done: int) -> bytes:
    script, steps = plan(model)
    message: dict[str, object] = {"role": "assistant", "content": None}
    if done < len(steps):
        message["tool_calls"] = [call_json(steps[done], encode(steps[done].arguments).decode())]
    else:
        message["content"] = "".join(script.answer())
    finish = "tool_calls" if done < len(steps) else "stop"
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return envelope(model, done, "chat.completion", choices=[choice], usage=USAGE)


@lru_cache(maxsize=1024)
def streamed_reply(model: str, done: int) -> list[bytes]:
    """The reply's SSE events, each already framed as one HTTP chunk."""
    script, steps = plan(model)

    def event(delta: dict[str, object], finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return envelope(model, done, "chat.completion.chunk", choices=[choice])

    if done < len(steps):
        arguments = encode(steps[done].arguments).decode()
        opening = {"index": 0, **call_json(steps[done], "")}
        events = [event({"role": "assistant", "content": None, "tool_calls": [opening]})]
        for i in range(0, len(arguments), FRAGMENT):
            fragment = {"index": 0, "function": {"arguments": arguments[i : i + FRAGMENT]}}
            events.append(event({"tool_calls": [fragment]}))
        events.append(event({}, "tool_calls"))
    else:
        events = [event({"role": "assistant", "content": ""})]
        events += [event({"content": token}) for token in script.answer()]
        events.append(event({}, "stop"))
    events += [envelope(model, done, "chat.completion.chunk", choices=[], usage=USAGE), b"[DONE]"]
    lines = (b"data: %b\n\n" % data for data in events)
    return [b"%x\r\n%b\r\n" % (len(line), line) for line in lines]


async def completions(http: web.Request) -> web.StreamResponse:
    try:
        request = decode_request(await http.read())
        done = verify(request)
    except (ValueError, TypeError, msgspec.DecodeError, ConnectionResetError) as error:
        return web.json_response({"error": {"message": str(error)}}, status=400)
    script, _ = plan(request.model)
    if script.delay:
        await asyncio.sleep(script.delay / 1000)
    if not request.stream:
        return web.Response(body=whole_reply(request.model, done), content_type="application/json")

    chunks = streamed_reply(request.model, done)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    response.enable_chunked_encoding()
    await response.prepare(http)
    # Writing framed chunks straight to the transport keeps the server ahead of every
    # client, so that a client's cost does not depend on how the two were scheduled.
    for data in chunks if script.gap else [b"".join(chunks)]:
        if script.gap:
            await asyncio.sleep(script.gap / 1000)
        if http.transport is None:
            break
        http.transport.write(data)
    return response


async def serve(port: int, lifetime: float) -> None:
    app = web.Application(client_max_size=64 << 20)
    app.router.add_post("/v1/chat/completions", completions)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", port))
    await web.SockSite(runner, listener, backlog=4096).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.sleep(lifetime)
    await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--lifetime", type=float, default=7200, help="seconds until it exits")
    args = parser.parse_args()
    asyncio.run(serve(args.port, args.lifetime))
