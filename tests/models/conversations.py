"""Requests and stream events that the tests of this folder share."""

import json

from tests.support.server import Server, Verbatim
from treadle.models import Request
from treadle.types import Message, Text, ToolResult, ToolSpec

HELLO = Message("user", "Hello.")
NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
ADD = ToolSpec("add", "Add two numbers.", {"type": "object", "properties": NUMBERS})


def ask(*messages, **fields):
    return Request(messages=messages or (HELLO,), **fields)


def said(reply):
    return Message("assistant", reply.parts, reply.origin)


def results_of(reply, text="3"):
    results = (ToolResult(call.id, call.name, (Text(text),)) for call in reply.tool_calls)
    return Message("tool", tuple(results))


def sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def chat_stream(*deltas, finish="stop"):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return sse(*chunks, {"choices": [{"delta": {}, "finish_reason": finish}]}) + "data: [DONE]\n\n"


def fragment(arguments, name=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


async def read(body, protocol="openai-chat", emit=None, **response):
    """The reply that a client gets from this response, which may be given as JSON data."""
    if isinstance(body, dict):
        body = json.dumps(body)
    async with Server(Verbatim(body, **response)) as server:
        return await server.model(protocol, max_retries=0).complete(ask(), emit)
