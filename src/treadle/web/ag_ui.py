"""The AG-UI protocol, version 1.0."""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from starlette.exceptions import HTTPException

from treadle.errors import ToolError
from treadle.runtime import Session
from treadle.types import Pending, PluginEvent
from treadle.web.access import Visit
from treadle.web.api import Id, Reason
from treadle.web.attachments import inline_file
from treadle.web.protocol_run import ClientResponse, ProtocolRun
from treadle.web.shared import STATE, TOOLS
from treadle.web.snapshot import UNFINISHED, AssistantMessage, Snapshot, ToolMessage, UserMessage
from treadle.web.sse import EventStream
from treadle.web.translator import Chunks, Kind

_MAX_SHARED_BYTES = 500_000
_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class _Source(Struct, rename="camel"):
    value: str = ""
    mime_type: str = ""


class _AgUiPart(Struct):
    type: str
    text: str = ""
    source: _Source = field(default_factory=_Source)


class _AgUiMessage(Struct, rename="camel"):
    id: Id
    role: str
    content: str | list[_AgUiPart] | dict[str, Any] | None = None
    tool_call_id: str = ""
    error: str | None = None

    def blocks(self) -> list[Any]:
        if not isinstance(self.content, list):
            return [self.content] if isinstance(self.content, str) else []
        return [
            p.text if p.type == "text" else inline_file(p.source.value, p.source.mime_type)
            for p in self.content
        ]


class _Decision(Struct):
    approved: bool
    reason: Reason = ""


class _Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: _Decision | None = None


class _AgUiInput(Struct, rename="camel"):
    thread_id: Id
    run_id: Id
    messages: list[_AgUiMessage]
    resume: list[_Resume] | None = None
    tools: Any = None
    state: Any = None


async def run(visit: Visit) -> EventStream:
    given = await visit.body(_AgUiInput)
    turn = ProtocolRun(visit, given.thread_id, AgUi(given.thread_id, given.run_id))
    last = given.messages[-1] if given.messages else None
    resent = last and (await turn.chat.session.state()).knows(last.id)
    sends = last and last.role == "user" and not (resent and given.resume)
    if not (sends and resent):  # A client that reattaches has an older state than the log.
        await _take_shared(visit, turn.chat.session, given, with_tools=bool(sends))
    if last and sends:
        await turn.send(last.id, last.blocks())
    else:
        await turn.respond([*map(_decision, given.resume or ()), *_answers(given.messages)])
    return turn.stream({})


async def _take_shared(
    visit: Visit, session: Session[Any], given: _AgUiInput, *, with_tools: bool
) -> None:
    """Log what has changed of a client's tools and state. A client with no state sends `{}`."""
    services, known = visit.site.agent.services, (await session.state()).plugin_data
    brought = {STATE: given.state} if given.state else {}
    brought |= {TOOLS: given.tools or []} if with_tools else {}
    brought = {name: data for name, data in brought.items() if name in services}
    if len(msgspec.json.encode(brought)) > _MAX_SHARED_BYTES:
        raise HTTPException(413, f"The tools and the state are over {_MAX_SHARED_BYTES:,} bytes.")
    events = []
    for name, data in brought.items():
        plugin = services[name]
        try:
            if (data := plugin.accept(data)) == known.get(name, []):
                continue
            if plugin.checked:
                data = plugin.accept(msgspec.json.decode(await session.checked(_json(data))))
        except (ToolError, msgspec.DecodeError) as error:
            raise HTTPException(422, f"The {name} cannot be taken. {error}") from None
        events.append(PluginEvent(name, data))
    await session.note(lambda _: events)


def _decision(entry: _Resume) -> ClientResponse:
    if entry.status == "cancelled":
        return ClientResponse(entry.interrupt_id, False)
    if not entry.payload:
        raise HTTPException(422, 'Resolve an interrupt with the payload {"approved": true|false}.')
    return ClientResponse(entry.interrupt_id, entry.payload.approved, entry.payload.reason)


def _answers(messages: list[_AgUiMessage]) -> list[ClientResponse]:
    """The results that end the history."""
    answers = []
    for message in reversed(messages):
        if message.role != "tool":
            break
        blocks, error = message.blocks(), message.error
        result = blocks[0] if len(blocks) == 1 else blocks
        answers.append(
            ClientResponse(message.tool_call_id, not error, error or "", result, "answer")
        )
    return answers


class AgUi:
    def __init__(self, thread: str, run: str) -> None:
        self._run = {"threadId": thread, "runId": run}
        self._interrupts: list[dict[str, Any]] = []

    def start(self, input_id: str) -> Chunks:
        yield {"type": "RUN_STARTED", "protocolVersion": "1.0", **self._run}

    def open(self, kind: Kind, id: str) -> Chunks:
        if kind == "reasoning":
            yield {"type": "REASONING_START", "messageId": f"{id}-reasoning"}
        yield _of_message(kind, id, "START", role="assistant" if kind == "text" else kind)

    def delta(self, kind: Kind, id: str, text: str) -> Chunks:
        yield _of_message(kind, id, "CONTENT", delta=text)

    def close(self, kind: Kind, id: str) -> Chunks:
        yield _of_message(kind, id, "END")
        if kind == "reasoning":
            yield {"type": "REASONING_END", "messageId": f"{id}-reasoning"}

    def discard(self, snapshot: Snapshot) -> Chunks:
        """Text cannot be taken back, but the history can be stated again without it."""
        yield {"type": "MESSAGES_SNAPSHOT", "messages": list(_history(snapshot))}

    def reply(self, message: AssistantMessage) -> Chunks:
        yield from ()

    def state(self, state: Any) -> Chunks:
        yield {"type": "STATE_SNAPSHOT", "snapshot": state}

    def call(self, id: str, name: str, arguments: Any, done: bool = False) -> Chunks:
        yield {"type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": name}
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": _json(arguments)}
        yield {"type": "TOOL_CALL_END", "toolCallId": id}

    def result(self, call: ToolMessage) -> Chunks:
        ids = {"messageId": f"{call.id}-result", "toolCallId": call.id}
        yield {"type": "TOOL_CALL_RESULT", "role": "tool", "content": call.result, **ids}

    def ask(self, request: Pending, announced: bool) -> Chunks:
        """A call with no result is the client's to run. An approval is an interrupt."""
        if not announced:
            yield from self.call(request.call_id, request.tool, request.arguments)
        if request.kind == "approval":
            expiry = datetime.fromtimestamp(min(request.expires_at, 2**34), UTC)
            self._interrupts.append(
                {
                    "id": request.id,
                    "reason": "tool_call",
                    "message": request.reason,
                    "toolCallId": request.call_id,
                    "responseSchema": _DECISION,
                    "expiresAt": expiry.isoformat(),
                }
            )

    def finish(self, status: str, error: str) -> Chunks:
        if status == "failed":
            yield {"type": "RUN_ERROR", "message": error}
            return
        outcome: dict[str, Any] = {"type": "cancelled" if status == "cancelled" else "success"}
        if self._interrupts:
            outcome = {"type": "interrupt", "interrupts": self._interrupts}
        yield {"type": "RUN_FINISHED", "outcome": outcome, **self._run}


def _of_message(kind: Kind, id: str, part: str, **fields: str) -> dict[str, str]:
    id = id if kind == "text" else f"{id}-reasoning"
    return {"type": f"{kind.upper()}_MESSAGE_{part}", "messageId": id, **fields}


def _history(snapshot: Snapshot) -> Chunks:
    for message in snapshot.messages:
        id = message.id
        if isinstance(message, UserMessage):
            yield {"id": id, "role": "user", "content": message.text}
        elif isinstance(message, AssistantMessage):
            if message.reasoning:
                yield {"id": f"{id}-reasoning", "role": "reasoning", "content": message.reasoning}
            yield {"id": id, "role": "assistant", "content": message.text}
        elif isinstance(message, ToolMessage) and message.status not in UNFINISHED:
            function = {"name": message.name, "arguments": _json(message.arguments or {})}
            calls = [{"id": id, "type": "function", "function": function}]
            yield {"id": id, "role": "assistant", "toolCalls": calls}
            result = {"toolCallId": id, "content": message.result}
            yield {"id": f"{id}-result", "role": "tool", **result}


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
