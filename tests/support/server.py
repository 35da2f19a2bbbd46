"""A loopback model server that speaks all four protocols and refuses what real providers refuse.

    async with Server(Call("add", {"a": 1, "b": 2}), "It is 3.") as server:  # or plain `with`
        agent = Agent(server.model("anthropic"), tools=[add])  # or base_url=server.url
        ...
        assert server.requests[1].results == ["3"]

Each request takes the next step of the script; after the last, `default=` is used if given.
A step is text, a `Call`, a `Think`, a list of these, an `Answer` (which adds a finish reason, usage
and faults), a `Fail`, a `Verbatim`, or a function, maybe async, from a `Seen` to any of those.

`with Server(...)` serves from a thread of its own, so sync code and subprocesses can use it.
`python -m tests.support.server [TEXT]` prints its URL, and answers TEXT until stdin closes.
`check(protocol, body)` applies the history rules to a prepared body, with no HTTP.
"""

import asyncio
import inspect
import json
import sys
import threading
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.server_replies import Answer, Call, Think, render
from tests.support.server_rules import PROTOCOLS, Refused, Seen, check

__all__ = [
    "PROTOCOLS",
    "Answer",
    "Call",
    "Fail",
    "Refused",
    "Seen",
    "Server",
    "Think",
    "Verbatim",
    "check",
]

OVERFLOW = {
    "openai-chat": "This model's maximum context length is {window} tokens. You sent {tokens}.",
    "openai-responses": "Your input exceeds the context window of this model.",
    "anthropic": "prompt is too long: {tokens} tokens > {window} maximum",
    "gemini": "The input token count ({tokens}) exceeds the maximum number of tokens allowed.",
}


@dataclass
class Fail:
    """An HTTP error. By default it asks for a retry at once, which keeps tests quick."""

    status: int = 500
    message: str = "Something went wrong."
    headers: dict = field(default_factory=lambda: {"retry-after": "0"})
    code: str | None = None


@dataclass
class Verbatim:
    """Exactly these bytes, or this list of chunks. `then` is "end", "drop" or "hang"."""

    body: str | bytes | list
    status: int = 200
    content_type: str | None = "text/event-stream"
    headers: dict = field(default_factory=dict)
    then: str = "end"


class Server:
    def __init__(self, *script, default=None, window=None, key=None, images=True, ssl=None):
        """`window` is in tokens of four bytes of the body. With `images=False` they are refused."""
        self.script = deque(script)
        self.default = default
        self.window = window
        self.key = key
        self.images = images
        self.ssl = ssl
        self.requests: list[Seen] = []
        """Those that passed the checks. Each of the others has its reason in `refused`."""
        self.refused: list[str] = []
        self.connections = set()

    def model(self, protocol="openai-chat", name="test-model", **options):
        from treadle.models import Model

        options.setdefault("api_key", self.key)
        return Model(name, protocol=protocol, base_url=self.url, **options)

    async def __aenter__(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True, access_log=None),
            shutdown_timeout=0.01,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self.ssl, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if self.ssl else 'http'}://127.0.0.1:{self.port}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return asyncio.run_coroutine_threadsafe(self.__aenter__(), self._loop).result()

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self.__aexit__(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _handle(self, request):
        self.connections.add(request.transport.get_extra_info("peername"))
        raw = await request.content.read()
        protocol = next((name for name, end in PROTOCOLS.items() if end in request.path), None)
        protocol = "anthropic" if request.path.endswith("awPredict") else protocol  # On Vertex AI.
        if protocol is None:
            return _error(Fail(404, f"No route {request.path}."))
        if self.key and not any(self.key in value for value in request.headers.values()):
            return _error(Fail(401, "Invalid API key."))
        try:
            seen = check(protocol, json.loads(raw))
            seen.url, seen.headers, seen.tokens = request.raw_path, request.headers, len(raw) // 4
            if self.window and seen.tokens > self.window:
                raise Refused(OVERFLOW[protocol].format(tokens=seen.tokens, window=self.window))
            if seen.media and not self.images:
                raise Refused("This model does not support image input.")
        except Refused as refusal:
            self.refused.append(str(refusal))
            return _error(Fail(400, str(refusal)))
        self.requests.append(seen)
        step = self.script.popleft() if self.script else self.default
        if callable(step):
            step = step(seen)
        if inspect.isawaitable(step):
            step = await step
        if step is None:
            step = Fail(400, f"The script has no reply for request {len(self.requests)}.")
        if isinstance(step, Fail):
            return _error(step)
        if isinstance(step, Verbatim):
            return await _send(request, step)
        answer = step if isinstance(step, Answer) else Answer(step)
        return await _play(request, seen, answer, len(self.requests))


def _error(fail):
    error = {"message": fail.message, "code": fail.code}
    return web.json_response({"error": error}, status=fail.status, headers=fail.headers)


async def _play(request, seen, answer, number):
    streamed = seen.body.get("stream") or "alt=sse" in seen.url
    events, whole = render(seen, answer, number)
    if streamed:
        chunks = [_frame(seen.protocol, event) for event in events]
    else:
        chunks = [json.dumps(whole, ensure_ascii=False).encode()]
    if answer.fault:
        # All the content is sent, but nothing that says that it is complete.
        ends = ("finish_reason", "stop_reason", "finishReason", "incomplete_details")
        last = next(
            i for i, chunk in enumerate(chunks) if any(f'"{e}"'.encode() in chunk for e in ends)
        )
        chunks = chunks[:last] if streamed else [chunks[0][:-9]]
        if answer.fault == "error":
            error = {
                "type": "error",
                "error": {"type": "overloaded_error", "message": "Overloaded"},
            }
            chunks = [*chunks, _frame(seen.protocol, error)] if streamed else [json.dumps(error)]
    kind = "text/event-stream" if streamed else "application/json"
    then = answer.fault if answer.fault in ("drop", "hang") else "end"
    return await _send(request, Verbatim(chunks, content_type=kind, then=then), answer.delay)


def _frame(protocol, event):
    if event == "[DONE]":
        return b"data: [DONE]\n\n"
    name = f"event: {event['type']}\n" if protocol in ("anthropic", "openai-responses") else ""
    end = "\r\n\r\n" if protocol == "gemini" else "\n\n"
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}{end}".encode()


async def _send(request, step, delay=0):
    kind = {"Content-Type": step.content_type} if step.content_type else {}
    response = web.StreamResponse(status=step.status, headers=kind | step.headers)
    try:
        await response.prepare(request)
        for chunk in step.body if isinstance(step.body, list) else [step.body]:
            await response.write(chunk.encode() if isinstance(chunk, str) else chunk)
            await asyncio.sleep(delay)
        if step.then == "drop":
            request.transport.close()
        while step.then == "hang":  # Until the client leaves.
            await response.write(b": keep-alive\n\n")
            await asyncio.sleep(0.02)
    except ConnectionError:
        pass
    return response


if __name__ == "__main__":
    with Server(default=sys.argv[1] if sys.argv[1:] else "Hello.") as running:
        print(running.url, flush=True)
        sys.stdin.read()
