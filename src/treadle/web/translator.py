"""One turn as a run of plain steps, which AG-UI and Vercel's stream each put in their own words."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, Protocol

from treadle.types import CallId, Pending
from treadle.web.shared import STATE, TOOLS
from treadle.web.snapshot import UNFINISHED, AssistantMessage, Snapshot, ToolMessage
from treadle.web.store import ChatStore

Chunks = Iterator[Any]
Kind = Literal["reasoning", "text"]


class Dialect(Protocol):
    """Each method gives the chunks that tell a client of one step."""

    def start(self, input_id: str) -> Chunks: ...
    def open(self, kind: Kind, id: str) -> Chunks: ...
    def delta(self, kind: Kind, id: str, text: str) -> Chunks: ...
    def close(self, kind: Kind, id: str) -> Chunks: ...
    def discard(self, snapshot: Snapshot) -> Chunks: ...
    def reply(self, message: AssistantMessage) -> Chunks: ...
    def state(self, state: Any) -> Chunks: ...
    def call(self, id: str, name: str, arguments: Any, done: bool = False) -> Chunks: ...
    def result(self, call: ToolMessage) -> Chunks: ...
    def ask(self, request: Pending, announced: bool) -> Chunks: ...
    def finish(self, status: str, error: str) -> Chunks: ...


class Translator:
    """Turns snapshots into a dialect's chunks, and remembers what its client has been told."""

    def __init__(self, store: ChatStore, dialect: Dialect) -> None:
        self.input = ""
        """The id of the message whose turn is translated."""
        self.announced: set[str] = set()
        """Calls that the client knows of."""
        self._store = store
        self._dialect = dialect
        self._read = 0
        """How many messages need no more telling."""
        self._handed: set[str] = set()
        """Calls that this client was told to run."""
        self._told: set[str] = set()
        self._open: tuple[Kind, str] | None = None
        self._sent: dict[Kind, str] = {"reasoning": "", "text": ""}
        self._reply = ""
        self._state: Any = None

    def go_on_from(self, paused: Snapshot) -> None:
        """The client has been told all up to here, and has been asked what was pending."""
        self.announced = {call.id for call in paused.calls if _is_under_way(call, paused)}
        self.announced |= {self.as_told(request).call_id for request in paused.pending}
        self._handed = {request.call_id for request in paused.pending if request.kind != "approval"}
        self._told = {message.id for message in paused.messages} - {c.id for c in paused.calls}

    def news(self, snapshot: Snapshot) -> Chunks:
        transcript, dialect = self._store.transcript, self._dialect
        state = transcript.state
        if (shared := state.plugin_data.get(STATE)) is not self._state:
            self._state = shared
            yield from dialect.state(shared)
        if not (turn := state.turn_of.get(self.input)):
            return
        number = next(n for n in reversed(range(len(state.turns))) if state.turns[n] is turn)
        for message in snapshot.messages[self._read :]:
            if message.turn < number:
                self._read += 1
            elif message.turn > number or message.id in self._told:
                continue
            elif isinstance(message, AssistantMessage):
                yield from self._write(snapshot, message.id, message.reasoning, message.text)
                yield from self.close()
                yield from dialect.reply(message)
                self._told.add(message.id)
            elif isinstance(message, ToolMessage) and message.id not in transcript.preview.hosted:
                yield from self._tell_call(message, snapshot)
        if turn is state.turn and (snapshot.text or snapshot.reasoning):
            yield from self._write(snapshot, transcript.reply_id, snapshot.reasoning, snapshot.text)

    def _tell_call(self, call: ToolMessage, snapshot: Snapshot) -> Chunks:
        finished = call.status not in UNFINISHED
        if (finished or _is_under_way(call, snapshot)) and call.id not in self.announced:
            self.announced.add(call.id)
            yield from self.close()
            done = finished and (
                call.kind in ("client", "wait", "hosted") or call.arguments is None
            )
            yield from self._dialect.call(call.id, call.name, call.arguments or {}, done)
        if finished:
            self._told.add(call.id)
            if call.id not in self._handed or call.status not in ("ok", "error"):
                yield from self._dialect.result(call)

    def _write(self, snapshot: Snapshot, id: str, reasoning: str, text: str) -> Chunks:
        now: dict[Kind, str] = {"reasoning": reasoning, "text": text}
        retried = id == self._reply and not all(now[k].startswith(self._sent[k]) for k in now)
        if retried or id != self._reply:
            yield from self.close()
            yield from self._dialect.discard(_without(snapshot, id)) if retried else ()
            self._reply, self._sent = id, {"reasoning": "", "text": ""}
        for kind, whole in now.items():
            if more := whole[len(self._sent[kind]) :]:
                if self._open != (kind, id):
                    yield from self.close()
                    yield from self._dialect.open(kind, id)
                    self._open = kind, id
                yield from self._dialect.delta(kind, id, more)
        self._sent = now

    def say_waiting(self, snapshot: Snapshot) -> Chunks:
        """A stream that ended in silence would pass for a finished run."""
        kinds = " and ".join(sorted({request.kind for request in snapshot.waits}))
        text = " ".join([f"Waiting for its {kinds}.", *(it.reason for it in snapshot.waits)])
        yield from self._write(snapshot, f"wait-{snapshot.seq}", "", text.strip())
        yield from self.close()

    def close(self) -> Chunks:
        if self._open:
            yield from self._dialect.close(*self._open)
        self._open = None

    def as_told(self, request: Pending) -> Pending:
        """A client runs its tool on hearing the name, so the approval goes by another name."""
        transcript = self._store.transcript
        declared = [it["name"] for it in transcript.state.plugin_data.get(TOOLS, ())]
        is_clients = request.tool in declared or transcript.tools.kind(request.tool) == "client"
        if request.kind == "approval" and is_clients:
            return replace(request, call_id=CallId(request.id), tool=f"allow_{request.tool}")
        return request


def _is_under_way(call: ToolMessage, snapshot: Snapshot) -> bool:
    """Whether the server runs it. Other calls are told by their request, with its arguments."""
    asked = any(request.call_id == call.id for request in snapshot.pending)
    known = call.arguments is not None
    return call.status != "queued" and call.kind in ("tool", "agent") and known and not asked


def _without(snapshot: Snapshot, id: str) -> Snapshot:
    """The snapshot as it was before the reply `id`."""
    ids = [message.id for message in snapshot.messages]
    return Snapshot(messages=snapshot.messages[: ids.index(id) if id in ids else None])
