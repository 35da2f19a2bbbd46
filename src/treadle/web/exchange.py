"""One turn as a run of plain steps, which AG-UI and Vercel's stream each put in their own words.

Their clients post a whole history. Only its last message, or their decisions, are ever read.
"""

import base64
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
from starlette.exceptions import HTTPException

from treadle.errors import ApprovalClosed
from treadle.prompts.messages import user_message
from treadle.types import CallId, Pending
from treadle.types.ids import new_id
from treadle.web.attachments import Upload, check_size
from treadle.web.controller import ChatController
from treadle.web.site import Visit
from treadle.web.snapshot import UNFINISHED, AssistantMessage, Snapshot, ToolMessage
from treadle.web.sse import KEEP_ALIVE, EventStream, frame, snapshots

Chunks = Iterator[Any]
Kind = Literal["reasoning", "text"]
_TAKEN = (
    "A client was already told to run {}, and may have done so. "
    "Send its result, or a new message to go on without it."
)


class Dialect(Protocol):
    """Each method gives the chunks that tell a client of one step."""

    def start(self, input_id: str) -> Chunks: ...
    def open(self, kind: Kind, id: str) -> Chunks: ...
    def delta(self, kind: Kind, id: str, text: str) -> Chunks: ...
    def close(self, kind: Kind, id: str) -> Chunks: ...
    def discard(self, snapshot: Snapshot) -> Chunks: ...
    def reply(self, message: AssistantMessage) -> Chunks: ...
    def call(self, id: str, name: str, arguments: Any, done: bool = False) -> Chunks: ...
    def result(self, call: ToolMessage) -> Chunks: ...
    def ask(self, request: Pending, announced: bool) -> Chunks: ...
    def finish(self, status: str, error: str) -> Chunks: ...


class Response(NamedTuple):
    """What a client says to a request, which `id` names by its own id or by its call's."""

    id: str
    accepted: bool
    reason: str = ""
    result: Any = None
    kind: Literal["approval", "answer"] = "approval"


class Exchange:
    def __init__(self, visit: Visit, thread: str, dialect: Dialect) -> None:
        self.chat: ChatController = visit.chat_named("thread", thread)
        self._visit = visit
        self._dialect = dialect
        self._input = ""
        self._after = 0
        """The turn has not stopped until the log is past this number."""
        self._read = 0
        """How many messages need no more telling."""
        self._announced: set[str] = set()
        self._handed: set[str] = set()
        """Calls that this client was told to run."""
        self._told: set[str] = set()
        self._open: tuple[Kind, str] | None = None
        self._sent: dict[Kind, str] = {"reasoning": "", "text": ""}
        self._reply = ""

    async def send(self, id: str, prompt: list[Any]) -> None:
        """Send a message. One that is known is answered from the log, or retried if it failed."""
        check_size(prompt)
        state, self._input = await self.chat.session.state(), id
        turn = state.turn_of.get(id)
        if turn and turn.input.id == id and turn.input.message != user_message(prompt):
            raise HTTPException(409, "A message that was sent cannot be edited. Send a new one.")
        if turn and turn is state.turns[-1] and turn.ended and turn.ended.status == "failed":
            self._after = state.seq
            await self.chat.resume()
        else:
            await self.chat.run(prompt, id=id)

    async def respond(self, responses: Sequence[Response]) -> list[Pending]:
        """Record the responses whose requests are open, and return those requests."""
        await self.chat.store.load(self.chat.session)
        before, turn = self.chat.store.snapshot, self.chat.store.transcript.state.turn
        given = {(response.kind, response.id): response for response in responses}
        matched = [
            (request, response)
            for request in before.pending
            if (response := given.get((request.kind, request.id)))
            or (response := given.get((request.kind, request.call_id)))
        ]
        if not (turn and matched):
            raise ApprovalClosed("Send a new user message, or respond to a request that is open.")
        for request, response in matched:
            if request.kind == "answer" and response.accepted:
                await self.chat.answer(request.id, response.result)
            else:
                await self._visit.decide(request, response.accepted, response.reason)
        self._input = turn.input.id
        self._announced = {call.id for call in before.calls if _is_under_way(call, before)}
        self._announced |= {self._as_told(request).call_id for request in before.pending}
        self._handed = {request.call_id for request in before.pending if request.kind == "answer"}
        self._told = {message.id for message in before.messages} - {c.id for c in before.calls}
        return [self._as_told(request) for request, _ in matched]

    async def rejoin(self) -> bool:
        """Tell the turn that is running from its start, if there is one."""
        state = await self.chat.session.state()
        if not state.idle:
            self._input = state.turn.input.id if state.turn else next(iter(state.queue))
        return not state.idle

    def stream(self, headers: dict[str, str], end: bytes = b"") -> EventStream:
        headers = {"x-treadle-session": self.chat.session.id, **headers}
        return EventStream(self._frames(end), self._visit.ended, headers)

    async def _frames(self, end: bytes) -> AsyncGenerator[bytes, None]:
        yield b"".join(map(frame, self._dialect.start(self._input)))
        resumed = False
        async with self.chat, aclosing(snapshots(self.chat.store)) as latest:
            async for snapshot in latest:
                ending = self._ending(snapshot)
                chunks = list(self._news(snapshot))
                chunks += await self._finish(snapshot, ending) if ending else ()
                yield b"".join(map(frame, chunks)) or KEEP_ALIVE
                if ending:
                    break
                if self.chat.store.transcript.stalled and not resumed:  # They have no such button.
                    resumed = True
                    await self.chat.resume()
        yield end

    def _ending(self, snapshot: Snapshot) -> str | None:
        transcript = self.chat.store.transcript
        turn = transcript.state.turn_of.get(self._input)
        if self.chat.store.failure:
            return "failed"
        if not turn or snapshot.seq <= self._after:
            return None
        return turn.ended.status if turn.ended else "waiting" if turn.blocked else None

    def _news(self, snapshot: Snapshot) -> Chunks:
        transcript, dialect = self.chat.store.transcript, self._dialect
        state = transcript.state
        if not (turn := state.turn_of.get(self._input)):
            return
        number = next(n for n in reversed(range(len(state.turns))) if state.turns[n] is turn)
        for message in snapshot.messages[self._read :]:
            if message.turn < number:
                self._read += 1
            elif message.turn > number or message.id in self._told:
                continue
            elif isinstance(message, AssistantMessage):
                yield from self._write(snapshot, message.id, message.reasoning, message.text)
                yield from self._close()
                yield from dialect.reply(message)
                self._told.add(message.id)
            elif isinstance(message, ToolMessage):
                yield from self._tell_call(message, snapshot)
        if turn is state.turn and (snapshot.text or snapshot.reasoning):
            yield from self._write(snapshot, transcript.reply_id, snapshot.reasoning, snapshot.text)

    def _tell_call(self, call: ToolMessage, snapshot: Snapshot) -> Chunks:
        finished = call.status not in UNFINISHED
        if (finished or _is_under_way(call, snapshot)) and call.id not in self._announced:
            self._announced.add(call.id)
            yield from self._close()
            done = finished and (call.kind == "client" or call.arguments is None)
            yield from self._dialect.call(call.id, call.name, call.arguments or {}, done)
        if finished:
            self._told.add(call.id)
            if call.id not in self._handed or call.status not in ("ok", "error"):
                yield from self._dialect.result(call)

    def _write(self, snapshot: Snapshot, id: str, reasoning: str, text: str) -> Chunks:
        now: dict[Kind, str] = {"reasoning": reasoning, "text": text}
        retried = id == self._reply and not all(now[k].startswith(self._sent[k]) for k in now)
        if retried or id != self._reply:
            yield from self._close()
            yield from self._dialect.discard(_without(snapshot, id)) if retried else ()
            self._reply, self._sent = id, {"reasoning": "", "text": ""}
        for kind, whole in now.items():
            if more := whole[len(self._sent[kind]) :]:
                if self._open != (kind, id):
                    yield from self._close()
                    yield from self._dialect.open(kind, id)
                    self._open = kind, id
                yield from self._dialect.delta(kind, id, more)
        self._sent = now

    def _close(self) -> Chunks:
        if self._open:
            yield from self._dialect.close(*self._open)
        self._open = None

    async def _finish(self, snapshot: Snapshot, status: str) -> list[Any]:
        chunks, error = list(self._close()), None if self.chat.store.failure else snapshot.error
        for request in map(self._as_told, snapshot.pending if status == "waiting" else ()):
            announced = request.call_id in self._announced
            if announced or request.kind == "approval" or await self._claim(request):
                chunks += self._dialect.ask(request, announced)
            else:
                status, error = "failed", _TAKEN.format(request.tool)
        return [*chunks, *self._dialect.finish(status, error or "The turn failed.")]

    async def _claim(self, request: Pending) -> bool:
        try:
            return await self.chat.claim(request.id, new_id())
        except ApprovalClosed:
            return False

    def _as_told(self, request: Pending) -> Pending:
        """A client runs its tool on hearing the name, so leave to run it is asked by another."""
        tools = self.chat.store.transcript.tools
        if request.kind == "approval" and tools.kind(request.tool) == "client":
            return replace(request, call_id=CallId(request.id), tool=f"allow_{request.tool}")
        return request


def _is_under_way(call: ToolMessage, snapshot: Snapshot) -> bool:
    """On the server. Any other call is told by its request, which has the arguments that count."""
    asked = any(request.call_id == call.id for request in snapshot.pending)
    known = call.arguments is not None
    return call.status != "queued" and call.kind != "client" and known and not asked


def _without(snapshot: Snapshot, id: str) -> Snapshot:
    """The snapshot as it was before the reply `id`."""
    ids = [message.id for message in snapshot.messages]
    return Snapshot(messages=snapshot.messages[: ids.index(id) if id in ids else None])


def inline_file(data: str, media_type: str, name: str | None = None) -> Any:
    """A file that a client sent as base64."""
    try:
        fields = {"data": base64.b64decode(data, validate=True), "media_type": media_type}
        return msgspec.convert(fields | {"name": name or ""}, Upload).content()
    except ValueError as error:
        raise HTTPException(422, f"Send each file inline, as base64: {error}.") from None
