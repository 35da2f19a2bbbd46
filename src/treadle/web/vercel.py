"""The UI message stream of Vercel's AI SDK, version 1."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from treadle.types import Pending, Source
from treadle.web.access import Visit
from treadle.web.api import Id, Reason
from treadle.web.attachments import inline_file
from treadle.web.protocol_run import ClientResponse, ProtocolRun
from treadle.web.snapshot import AssistantMessage, Snapshot, ToolMessage
from treadle.web.sse import EventStream
from treadle.web.translator import Chunks, Kind

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
_DONE = b"data: [DONE]\n\n"


class _Approval(Struct):
    id: str
    approved: bool | None = None
    reason: Reason | None = None


class _VercelPart(Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    state: str = ""
    tool_call_id: str = ""
    approval: _Approval | None = None
    output: Any = None
    error_text: str = ""


class _VercelMessage(Struct):
    id: Id
    role: str
    parts: list[_VercelPart]


class _VercelInput(Struct):
    id: Id
    messages: Annotated[list[_VercelMessage], Meta(min_length=1)]


async def run(visit: Visit) -> EventStream:
    given, dialect = await visit.body(_VercelInput), Vercel(visit.site.agent.name)
    turn, last = ProtocolRun(visit, given.id, dialect), given.messages[-1]
    if last.role == "user":
        await turn.send(last.id, list(_blocks(last.parts)))
    else:
        responses = list(_responses(last.parts))
        closed = await turn.respond(responses)
        own = {message.id for message in turn.chat.store.snapshot.messages}
        approved = {response.id for response in responses if response.accepted}
        dialect.message_id = last.id
        dialect.unseen = {
            request.call_id: request.id in approved
            for request in closed
            if request.kind == "approval" and request.call_id not in own
        }
    return turn.stream(_HEADERS, _DONE)


async def reattach(visit: Visit, thread: str) -> EventStream | None:
    turn = ProtocolRun(visit, thread, Vercel(visit.site.agent.name))
    return turn.stream(_HEADERS, _DONE) if await turn.rejoin() else None


def _blocks(parts: list[_VercelPart]) -> Iterator[Any]:
    for part in parts:
        if part.type == "text":
            yield part.text
        elif part.type == "file":
            yield inline_file(part.url.partition(";base64,")[2], part.media_type, part.filename)


def _responses(parts: list[_VercelPart]) -> Iterator[ClientResponse]:
    for part in parts:
        if part.state == "approval-responded" and (said := part.approval):
            yield ClientResponse(said.id, said.approved is True, said.reason or "")
        elif part.state in ("output-available", "output-error"):
            worked = part.state == "output-available"
            yield ClientResponse(part.tool_call_id, worked, part.error_text, part.output, "answer")


class Vercel:
    def __init__(self, agent: str) -> None:
        self._agent = agent
        self.message_id = ""
        """The client's message that this response carries on."""
        self.unseen: dict[str, bool] = {}
        """Decisions on calls whose result the client is not shown, such as a sub-agent's."""
        self._step: str | None = None
        self._running: set[str] = set()

    def start(self, input_id: str) -> Chunks:
        yield {"type": "start", "messageId": self.message_id or f"{input_id}-reply"}
        for id, approved in self.unseen.items():
            yield _output(id, "ok" if approved else "rejected", "Approved.")

    def open(self, kind: Kind, id: str) -> Chunks:
        if self._step != id:
            yield from self._next_step(id)
        yield {"type": f"{kind}-start", "id": f"{id}-{kind}"}

    def delta(self, kind: Kind, id: str, text: str) -> Chunks:
        yield {"type": f"{kind}-delta", "id": f"{id}-{kind}", "delta": text}

    def close(self, kind: Kind, id: str) -> Chunks:
        yield {"type": f"{kind}-end", "id": f"{id}-{kind}"}

    def discard(self, snapshot: Snapshot) -> Chunks:
        yield {"type": "reset-step"}

    def reply(self, message: AssistantMessage) -> Chunks:
        yield from _sources(message.sources)

    def state(self, state: Any) -> Chunks:
        yield from ()

    def call(self, id: str, name: str, arguments: Any, done: bool = False) -> Chunks:
        if self._step is None:
            yield from self._next_step(id)
        self._running.add(id)
        call = {"toolCallId": id, "toolName": name, "input": arguments}
        # `providerExecuted` keeps the client from running the call.
        yield {"type": "tool-input-available"} | call | ({"providerExecuted": True} if done else {})

    def result(self, call: ToolMessage) -> Chunks:
        self._running.discard(call.id)
        yield _output(call.id, call.status, call.result)
        yield from _sources(call.sources)

    def ask(self, request: Pending, announced: bool) -> Chunks:
        if not announced:
            # A client responds once all calls of the last step are settled, and one that
            # waits for a request from within it is not.
            if self._step != "requests" and (self._running or request.agent != self._agent):
                yield from self._next_step("requests")
            yield from self.call(request.call_id, request.tool, request.arguments)
            self._running.discard(request.call_id)
        if request.kind == "approval":
            ids = {"approvalId": request.id, "toolCallId": request.call_id}
            yield {"type": "tool-approval-request", "reason": request.reason, **ids}

    def finish(self, status: str, error: str) -> Chunks:
        if self._step:
            yield {"type": "finish-step"}
        if status == "failed":
            yield {"type": "error", "errorText": error}
        elif status == "cancelled":
            yield {"type": "abort"}
        else:
            reason = "tool-calls" if status == "waiting" else "stop"
            yield {"type": "finish", "finishReason": reason}

    def _next_step(self, id: str) -> Chunks:
        if self._step:
            yield {"type": "finish-step"}
        self._step = id
        yield {"type": "start-step"}


def _output(id: str, status: str, text: str) -> dict[str, str]:
    if status == "ok":
        return {"type": "tool-output-available", "toolCallId": id, "output": text}
    if status == "rejected":
        return {"type": "tool-output-denied", "toolCallId": id}
    return {"type": "tool-output-error", "toolCallId": id, "errorText": text}


def _sources(sources: Iterable[Source]) -> Chunks:
    for found in sources:
        yield {"type": "source-url", "sourceId": found.url, "url": found.url, "title": found.title}
