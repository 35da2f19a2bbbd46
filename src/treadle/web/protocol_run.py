"""One request of an AG-UI or Vercel client, and the stream that answers it.

Such clients post a whole history. Only its last message, or their decisions, are ever read.
"""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace
from starlette.exceptions import HTTPException

from treadle.errors import ApprovalClosed
from treadle.prompts.messages import user_message
from treadle.types import ApprovalAsked, ApprovalDecided, Event, Pending, TurnPaused
from treadle.types.data import new_id
from treadle.web.access import Visit
from treadle.web.attachments import as_prompt
from treadle.web.deciding import decide
from treadle.web.snapshot import Snapshot
from treadle.web.sse import KEEP_ALIVE, EventStream, Frames, frame, snapshots
from treadle.web.translator import Dialect, Translator

_CUT_OFF = "The server is closing, or you were signed out. Send the message again for the rest."
_TAKEN = (
    "A client was already told to run {}, and may have done so. "
    "Send its result, or a new message to go on without it."
)


class ClientResponse(NamedTuple):
    """What a client says to a request, which `id` names by its own id or by its call's."""

    id: str
    accepted: bool
    reason: str = ""
    result: Any = None
    kind: Literal["approval", "answer"] = "approval"


class ProtocolRun:
    def __init__(self, visit: Visit, thread: str, dialect: Dialect) -> None:
        self.chat = visit.chat_named("thread", thread)
        self._visit = visit
        self._dialect = dialect
        self._translator = Translator(self.chat.store, dialect)
        self._after = 0
        """The turn has not stopped until the log is past this number."""

    async def send(self, id: str, prompt: list[Any]) -> None:
        """Send a message. One that is known is answered from the log, or retried if it failed."""
        given = as_prompt(prompt)
        state, self._translator.input = await self.chat.session.state(), id
        turn = state.turn_of.get(id)
        is_comparable = turn and turn.input.id == id and not turn.input.changed  # By a check.
        if turn and is_comparable and turn.input.message != user_message(prompt):
            raise HTTPException(409, "A message that was sent cannot be edited. Send a new one.")
        if turn and turn is state.turns[-1] and turn.ended and turn.ended.status == "failed":
            self._after = state.seq
            await self.chat.resume()
        else:
            if state.turn and {it.on_message for it in state.turn.pending} == {"answer"}:
                await self.chat.store.load(self.chat.session)  # Its answer carries this turn on.
                self._translator.go_on_from(self.chat.store.snapshot)
            self._translator.input = await self.chat.run(given, id=id)

    async def respond(self, responses: Sequence[ClientResponse]) -> list[Pending]:
        """Record the responses whose requests are open, and return all that they name.

        One that only repeats how an approval came out, as when someone else gave it or it has
        expired, records nothing. It still gets the rest of the turn.
        """
        state = await self.chat.session.state()
        turn = state.turns[-1] if state.turns else None
        events = await self.chat.session.events(turn.seq) if turn else []
        asked = {it.request.id: it.request for it in events if type(it) is ApprovalAsked}
        approved = {it.request_id for it in events if type(it) is ApprovalDecided and it.approved}
        given: dict[tuple[str, str], Any] = {
            (response.kind, response.id): response for response in responses
        }
        unanswered, named = {request.id for request in state.pending}, {}
        for id, request in asked.items():
            kind = "answer" if request.kind == "question" else request.kind
            said = given.get((kind, id)) or given.get((kind, request.call_id))
            repeats = said and said.kind == "approval" and said.accepted == (id in approved)
            if said and (id in unanswered or repeats):
                named[id] = said
        if not (turn and named):
            raise ApprovalClosed("Send a new user message, or respond to a request that is open.")
        pause = _pause_on(named, events)
        before = await self.chat.store.load(self.chat.session, pause.seq if pause else 0)
        for id in filter(unanswered.__contains__, named):
            await self._record(asked[id], named[id])
        # A snapshot leaves out the requests that have expired since.
        pending = tuple(asked[id] for id in (pause.awaiting if pause else unanswered))
        self._translator.input = turn.input.id
        self._translator.go_on_from(replace(before or self.chat.store.snapshot, pending=pending))
        return [self._translator.as_told(asked[id]) for id in named]

    async def rejoin(self) -> bool:
        """Tell the turn that is running from its start, if there is one."""
        state = await self.chat.session.state()
        if not state.idle:
            self._translator.input = state.turn.input.id if state.turn else next(iter(state.queue))
        return not state.idle

    def stream(self, headers: dict[str, str], end: bytes = b"") -> EventStream:
        headers = {"x-treadle-session": self.chat.session.id, **headers}
        return EventStream(self._frames(end), headers)

    async def _frames(self, end: bytes) -> Frames:
        yield b"".join(map(frame, self._dialect.start(self._translator.input)))
        async with self.chat, aclosing(snapshots(self.chat.store, self._visit.has_ended)) as latest:
            async for snapshot in latest:
                ending = self._ending(snapshot)
                chunks = list(self._translator.news(snapshot))
                chunks += await self._finish(snapshot, ending) if ending else ()
                yield b"".join(map(frame, chunks)) or KEEP_ALIVE
                if ending:
                    break
            else:  # A stream that just ended would pass for the whole answer.
                yield b"".join(map(frame, self._dialect.finish("failed", _CUT_OFF)))
        yield end

    def _ending(self, snapshot: Snapshot) -> str | None:
        transcript = self.chat.store.transcript
        turn = transcript.state.turn_of.get(self._translator.input)
        if self.chat.store.failure:
            return "failed"
        if not turn or turn.resent or snapshot.seq <= self._after:
            return None
        return turn.ended.status if turn.ended else "waiting" if turn.blocked else None

    async def _finish(self, snapshot: Snapshot, status: str) -> list[Any]:
        chunks = list(self._translator.close())
        error = None if self.chat.store.failure else snapshot.error
        kept = self.chat.store.transcript.state.kept  # A client is asked for each only once.
        asked = [it for it in snapshot.pending if status == "waiting" and it.id not in kept]
        for request in map(self._translator.as_told, asked):
            announced = request.call_id in self._translator.announced
            if announced or request.kind != "answer" or await self._claim(request):
                chunks += self._dialect.ask(request, announced)
            else:
                status, error = "failed", _TAKEN.format(request.tool)
        if status == "waiting" and snapshot.waits and not snapshot.pending:
            chunks += self._translator.say_waiting(snapshot)
        return [*chunks, *self._dialect.finish(status, error or "The turn failed.")]

    async def _claim(self, request: Pending) -> bool:
        try:
            return await self.chat.claim(request.id, new_id())
        except ApprovalClosed:
            return False

    async def _record(self, request: Pending, response: ClientResponse) -> None:
        if request.kind != "approval" and response.accepted:
            await self.chat.answer(request.id, response.result)
        else:
            approved, reason = response.accepted, response.reason
            await decide(self._visit, request.session, request.id, approved=approved, reason=reason)


def _pause_on(ids: Iterable[str], events: list[Event]) -> TurnPaused | None:
    """Where the client's stream ended: the first of the last pauses on each request."""
    last = {id: it for it in events if type(it) is TurnPaused for id in it.awaiting}
    return min((last[id] for id in ids if id in last), key=lambda it: it.seq, default=None)
