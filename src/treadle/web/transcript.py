"""Folding a session's events into snapshots.

Logged events hold the system prompt, providers' state and raw arguments. All that a client is
shown of them is picked here.
"""

import time
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from treadle.sessions import SessionState, fold
from treadle.sessions.effects import unfinished
from treadle.tools.redaction import redacted
from treadle.types import (
    CallId,
    ChildEvent,
    HostedCall,
    HostedProgress,
    LiveEvent,
    OutputDelta,
    Pending,
    ReasoningDelta,
    Retrying,
    TextDelta,
    ToolCall,
)
from treadle.types import events as log
from treadle.types.messages import HOSTED, text_of
from treadle.types.reply import Charge
from treadle.web.attachments import attachments_of
from treadle.web.snapshot import (
    AssistantMessage,
    ChatMessage,
    Notice,
    Phase,
    Show,
    Snapshot,
    ToolMessage,
    Totals,
    UserMessage,
)
from treadle.web.tool_facts import ToolFacts, decision_of

Shown = TypeVar("Shown", bound=ChatMessage)
_KEPT_OUTPUT = 20_000
_WAITS = ("question", "timer", "signal", "outcome")
_HARMLESS_ERRORS = ("Blocked", "LimitReached", "TreadleError")
"""Errors whose text anyone may see. Others may quote a provider, and so a host or a key."""


class Transcript:
    """One session's messages and live text, from which snapshots are taken."""

    def __init__(
        self, tools: ToolFacts, show: Show | None, error_texts: bool, session: str | None
    ) -> None:
        self.state = SessionState()
        self.tools = tools
        self.stalled = False
        """Whether the session has work to do, and no writer."""
        self._session = session
        self._show = show
        self._error_texts = error_texts
        self.preview = Preview()
        self._shown: dict[tuple[type, str], ChatMessage | None] = {}
        self._calls: dict[str, ToolMessage] = {}
        """Each call's message, before `show` has changed it."""
        self._asked: dict[str, CallId] = {}
        """The call that each request is for."""
        self._with_secrets: set[str] = set()
        """Calls whose arguments are not all shown."""
        self._replies = 0
        self._usage = Totals()
        self._logged: Snapshot | None = None

    @property
    def reply_id(self) -> str:
        """The id that the reply which is streaming will have."""
        return f"reply-{self._replies + 1}"

    def add(self, event: log.Event | LiveEvent) -> None:
        if self.stalled:
            self.mark_stalled(False)
        if isinstance(event, LiveEvent):
            return self.preview.add(event)
        self._logged = None
        taken = self.state.queue.get(event.input_id) if type(event) is log.InputTaken else None
        fold((event,), self.state)
        if taken and taken.message:
            self._shown[UserMessage, taken.id] = self._user_message(taken)
        elif taken and taken.call and self.state.turn:
            self._add_call(next(iter(self.state.turn.calls)), taken.call, event)
        else:
            self._add_logged(event)

    def mark_stalled(self, stalled: bool) -> None:
        self.stalled, self._logged = stalled, None
        for started in unfinished(self.state):
            if (call := self._calls[started.call_id]).status != "waiting":
                cut = "interrupted" if started.read_only or call.kind == "agent" else "unknown"
                self._change_call(started.call_id, status=cut if stalled else "running")
        if stalled:
            self.preview.discard_reply()

    def snapshot(self) -> Snapshot:
        logged = self._logged = self._logged or self._from_log()
        if not self.state.turn:
            return logged
        text, reasoning = self.preview.reply()
        retry = 0 if text or reasoning else self.preview.retry
        if self._show and (text or reasoning):
            place = self._place(self.reply_id, time.time())
            reply = self._filtered(AssistantMessage(text, reasoning, **place))
            text, reasoning = (reply.text, reply.reasoning) if reply else ("", "")
        output = {
            id: call.result
            for id, live in self.preview.output.items()
            if live and (call := self._filtered(replace(self._calls[id], result=live)))
        }
        if hosted := self.preview.hosted:
            cards = (self._filtered(self._hosted(*it, time.time())) for it in hosted.items())
            logged = replace(logged, messages=(*logged.messages, *filter(None, cards)))
        return replace(logged, text=text, reasoning=reasoning, retry=retry, output=output)

    def _add_logged(self, event: log.Event) -> None:
        match event:
            case log.Replied(reply):
                text = reply.text or reply.refusal or ""
                reasoning = "" if event.private else reply.reasoning
                for number, hosted in enumerate(reply.hosted_calls):
                    card = self._hosted(f"hosted-{event.seq}-{number}", hosted, event.at)
                    end: Any = "ok" if reply.finish_reason == "stop" else "interrupted"
                    self._put(replace(card, status=end) if hosted.result is None else card)
                self._add_reply(event, text, reasoning, reply.sources, attachments_of(event))
                for id, call in zip(event.call_ids, reply.tool_calls, strict=True):
                    self._add_call(id, call, event)
                self._charge(reply.charge(event.at))
            case log.Interrupted(text):
                self._add_reply(event, text)
            case log.Spent(charge):
                self._charge(charge)
            case log.CallAsked(id, call):
                self._add_call(id, call, event)
            case log.ApprovalAsked(request, id) if request.call_id == id and request.kind in _WAITS:
                if request.kind != "outcome":  # That call has finished.
                    self._change_call(id, status="waiting", kind="wait")
            case log.ApprovalAsked(request, id) if request.call_id == id:
                self._asked[request.id] = id
                self._change_call(id, status="waiting", decision="", summary=request.summary)
            case log.ApprovalDecided(key) if key in self._asked:
                card = self._calls[id := self._asked[key]]
                if event.arguments:
                    edited = (card.arguments or {}) | event.arguments
                    self._change_call(
                        id, arguments=self.tools.redacted(card.name, edited), summary=""
                    )
                self._change_call(id, decision=decision_of(event), decided_by=event.by)
            case log.CallResolved(id) if event.by:
                for started, resolved in self.state.settled[-1:]:
                    if resolved is event and id not in self._calls:  # It was a sub-agent's.
                        self._add_call(id, ToolCall("", started.name, started.arguments), event)
                if id in self._calls:
                    said = {"status": event.outcome, "result": text_of(event.content)}
                    self._change_call(id, decision="settled", decided_by=event.by, **said)
            case log.ApprovalAsked(call_id=id) | log.CallParked(id):
                self._change_call(id, status="waiting")
            case log.CallStarted(id):
                self.preview.output.setdefault(id, "")
                self._change_call(id, status="running")
            case log.CallFinished(id):
                self.preview.output.pop(id, None)
                may_quote = event.outcome == "invalid" and id in self._with_secrets
                self._change_call(
                    id,
                    status=event.outcome,
                    result="The call was not valid." if may_quote else event.text,
                    attachments=attachments_of(event),
                    sources=event.sources,
                    duration=event.duration,
                )
            case log.Compacted() if event.summary:
                self._add_notice(event, "compacted", "Earlier messages were summarised.")
            case log.TurnEnded(status):
                self.preview = Preview()
                if event.value and not (turn := self.state.turns[-1]).replies:
                    self._add_reply(event, "Done." if event.value[1] == "null" else turn.text)
                elif status == "cancelled":
                    self._add_notice(event, "stopped", "Stopped.")
                elif status == "failed":
                    unsaid = f"The turn failed with {event.error_type}. The server's log says more."
                    may_say = self._error_texts or event.error_type in _HARMLESS_ERRORS
                    self._add_notice(event, "error", (may_say and event.error) or unsaid)

    def _add_reply(self, event: log.Event, text: str, *more: Any) -> None:
        if text.strip() or any(more):
            self._put(AssistantMessage(text, *more, **self._place(self.reply_id, event.at)))
        self._replies += 1
        self.preview.discard_reply()

    def _add_call(self, id: CallId, call: ToolCall, event: log.Event) -> None:
        arguments, kind = self.tools.redacted(call.name, call.arguments), self.tools.kind(call.name)
        place = self._place(id, event.at)
        if isinstance(event, log.CallAsked):
            place["parent"] = event.parent
            if event.redact is not None:  # Its tool need not be one of the agent's own.
                arguments = redacted(call.arguments or {}, event.redact)
        if HOSTED in (call.state or ()):
            arguments, kind = call.arguments, "tool"
        if arguments != call.arguments:
            self._with_secrets.add(id)
        self._calls[id] = ToolMessage(call.name, arguments, kind, **place)
        self._put(self._calls[id])

    def _hosted(self, id: str, call: HostedCall, at: float) -> ToolMessage:
        status: Any = "running" if call.result is None else "error" if call.is_error else "ok"
        place = self._place(id, at)
        return ToolMessage(call.name, call.arguments, "hosted", status, call.result or "", **place)

    def _change_call(self, id: CallId, **changes: Any) -> None:
        self._calls[id] = replace(self._calls[id], **changes)
        self._put(self._calls[id])

    def _add_notice(self, event: log.Event, kind: Any, text: str) -> None:
        self._put(Notice(kind, text, **self._place(f"notice-{event.seq}", event.at)))

    def _user_message(self, queued: log.InputQueued) -> UserMessage | None:
        # A sub-agent's task is its call's argument, which its parent's chat shows redacted.
        if not queued.message or (self.state.started and self.state.started.parent):
            return None
        later = self.state.scheduled.get(queued.id)
        place = self._place(queued.id, later.due if later else queued.at)
        text, files = queued.message.text, attachments_of(queued)
        return self._filtered(UserMessage(text, files, queued.scheduled, **place))

    def _unknown_call(self, call: log.CallStarted) -> Pending:
        owner = self.state.started.owner if self.state.started else None
        return self.tools.in_doubt(self._session or "", owner, call)

    def _charge(self, charge: Charge) -> None:
        total, cost = self._usage, None
        if total.cost is not None and (price := charge.cost) is not None:
            cost = total.cost + price
        self._usage = Totals(
            total.input_tokens + charge.usage.input_tokens,
            total.output_tokens + charge.usage.output_tokens,
            cost,
        )

    def _place(self, id: str, at: float) -> dict[str, Any]:
        return {"id": id, "turn": max(len(self.state.turns) - 1, 0), "at": at}

    def _put(self, message: ChatMessage) -> None:
        self._shown[type(message), message.id] = self._filtered(message)

    def _filtered(self, message: Shown) -> Shown | None:
        return cast(Shown | None, self._show(message)) if self._show else message

    def _from_log(self) -> Snapshot:
        state, phase, error = self.state, self._phase(), None
        if phase == "error":
            notice = self._shown.get((Notice, f"notice-{state.stopped_at}"))
            error = notice.text if isinstance(notice, Notice) else "The turn failed."
        active = state.turn.open if state.turn else ()
        calls = (self._shown[ToolMessage, id] for id in active)
        later = (self._user_message(it.input) for it in state.scheduled.values())
        return Snapshot(
            session=self._session,
            seq=state.seq,
            phase=phase,
            messages=tuple(filter(None, self._shown.values())),
            queued=tuple(filter(None, map(self._user_message, state.queue.values()))),
            scheduled=tuple(filter(None, later)),
            calls=tuple(call for call in calls if isinstance(call, ToolMessage)),
            todos=tuple(state.plugin_data.get("todos") or ()),
            pending=tuple(state.pending),
            waits=tuple(state.waits),
            unknown=tuple(map(self._unknown_call, state.unknown.values())),
            usage=self._usage,
            error=error,
            resumable=phase == "error" or self.stalled,
        )

    def _phase(self) -> Phase:
        state = self.state
        if not state.idle:
            if self.stalled:
                return "idle"
            return "tool-calling" if state.turn and state.turn.open else "thinking"
        if state.turn:
            return "waiting"
        ended = state.turns[-1].ended if state.turns else None
        if not ended or ended.status == "cancelled":
            return "idle"
        return "complete" if ended.status == "completed" else "error"


class Preview:
    """What live events add up to, until the log has the whole of it."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.hosted: dict[str, HostedCall] = {}
        self.retry = 0
        self.output: dict[str, str] = {}
        """Live output by call id. Only a running call has a key, so a stopped one adds nothing."""

    def add(self, event: LiveEvent) -> None:
        if type(event) is TextDelta:
            self.text.append(event.text)
        elif type(event) is ReasoningDelta:
            self.reasoning.append(event.text)
        elif type(event) is HostedProgress:
            self.hosted[f"live-{event.call.id}"] = event.call
        elif type(event) is Retrying:
            self.discard_reply()
            self.retry = event.attempt
        elif isinstance(event, OutputDelta | ChildEvent) and event.call_id in self.output:
            text = self.output[event.call_id] + _as_output(event)
            # Cutting in large steps lets nearly every change be sent as an addition.
            self.output[event.call_id] = (
                text[-_KEPT_OUTPUT:] if len(text) > 2 * _KEPT_OUTPUT else text
            )

    def discard_reply(self) -> None:
        self.text, self.reasoning, self.hosted, self.retry = [], [], {}, 0

    def reply(self) -> tuple[str, str]:
        """The text and the reasoning so far."""
        self.text, self.reasoning = ["".join(self.text)], ["".join(self.reasoning)]
        return self.text[0], self.reasoning[0]


def _as_output(event: log.Event | LiveEvent) -> str:
    if isinstance(event, OutputDelta):
        return event.text
    if isinstance(event, ChildEvent):
        if isinstance(event.event, TextDelta):
            return event.event.text
        if isinstance(event.event, log.CallStarted):
            return f"\n→ {event.event.name}\n"
        if isinstance(event.event, ChildEvent):
            return _as_output(event.event)
    return ""
