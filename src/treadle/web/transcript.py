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
from treadle.types import CallId, HostedCall, LiveEvent, Pending, ToolCall, live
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
_FAILED = "Something went wrong, and the reply was not finished."
"""An error's own text is for developers, and may quote a provider, and so a host or a key."""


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
        self._reply, self._goes_on = AssistantMessage("", id="", turn=0, at=0), False
        """The last reply, and whether the model is to go on with it."""
        self._left_out = 0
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
        self._left_out = len(self.state.turn.left_out) if self.state.turn else 0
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
        if self._goes_on:
            text, reasoning = self._reply.text + text, self._reply.reasoning + reasoning
        if self._show and (text or reasoning):
            place = self._place(self.reply_id, time.time())
            reply = self._filtered(AssistantMessage(text, reasoning, **place))
            text, reasoning = (reply.text, reply.reasoning) if reply else ("", "")
        output = {
            id: call.result
            for id, tail in self.preview.output.items()
            if tail and (call := self._filtered(replace(self._calls[id], result=tail)))
        }
        if hosted := self.preview.hosted:
            cards = (self._filtered(self._hosted(*it, time.time())) for it in hosted.items())
            logged = replace(logged, messages=(*logged.messages, *filter(None, cards)))
        now = {"retry": retry, "retry_in": retry and self.preview.retry_in, "output": output}
        return replace(logged, text=text, reasoning=reasoning, **now)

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
                if reply.finish_reason == "refusal" and not reply.refusal:
                    self._add_notice(event, "warning", "A content filter ended this reply early.")
                for id, call in zip(event.call_ids, reply.tool_calls, strict=True):
                    self._add_call(id, call, event)
                self._charge(reply.charge(event.at))
            case log.Interrupted(text):
                self._add_reply(event, text)
            case log.TurnResumed() if self.state.turns[-1].unfinished:
                self._shown.pop((AssistantMessage, self._reply.id), None)
                self._goes_on = True
            case log.Seeded(messages):
                for number, past in enumerate(messages):
                    if past.role in ("user", "assistant") and past.text.strip():
                        kind = UserMessage if past.role == "user" else AssistantMessage
                        self._put(kind(past.text, id=f"{event.id}-{number}", turn=-1, at=event.at))
            case log.InputChecked(id, message) if message or self.state.inputs[id].changed:
                queued = self.state.inputs[id]
                message = message or queued.message
                assert message
                sizes = {len(getattr(part, "data", "")) for part in message.parts}
                files = tuple(file for file in attachments_of(queued) if file.size in sizes)
                place = self._place(id, queued.at)
                self._put(UserMessage(message.text, files, queued.scheduled, **place))
                self._add_notice(event, "warning", "This message was changed before it was read.")
            case log.HandedOff(agent):
                self._add_notice(event, "handoff", f"{agent} has taken over.")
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
            case log.CancelAsked(key) if key and key in self._asked:  # It had outlasted its turn.
                self._change_call(self._asked[key], status="not_run", result="")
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
                is_mistake = event.outcome == "unknown" and event.guard == "unlisted"
                may_quote = event.outcome == "invalid" and id in self._with_secrets
                self._change_call(
                    id,
                    status="error" if is_mistake else event.outcome,
                    result="The call was not valid." if may_quote else event.text,
                    attachments=attachments_of(event),
                    sources=event.sources,
                    duration=event.duration,
                )
            case log.Compacted():
                turn = self.state.turn
                if lost := turn.left_out[self._left_out :] if turn else ():
                    names = {getattr(part, "name", "") or "part of your message" for part in lost}
                    text = f"The assistant could not read {', '.join(sorted(names))}."
                    self._add_notice(event, "warning", text)
                elif event.reason == "media":
                    self._add_notice(event, "warning", "Some attachments could not be read.")
                elif event.summary:
                    self._add_notice(event, "compacted", "Earlier messages were summarised.")
            case log.TurnEnded(status, error_type, error, value):
                self.preview = Preview()
                if self._goes_on:
                    self._add_reply(event, "")
                if value:
                    text = self.state.turns[-1].text
                    self._add_reply(event, "Done." if value[1] == "null" else text)
                elif status == "cancelled":
                    self._add_notice(event, "stopped", "Stopped.")
                elif error_type == "Blocked":
                    self._add_notice(event, "blocked", error or "This was blocked.")
                elif status == "failed":
                    told = error or f"The turn failed with {error_type}. See the server's log."
                    self._add_notice(event, "error", told if self._error_texts else _FAILED)

    def _add_reply(self, event: log.Event, text: str, *more: Any) -> None:
        """A reply that was continued is one message, since it may have been cut in any block."""
        reply = AssistantMessage(text, *more, **self._place(self.reply_id, event.at))
        names = ("text", "reasoning", "sources", "attachments")
        if self._goes_on:
            sums = {name: getattr(self._reply, name) + getattr(reply, name) for name in names}
            reply = replace(reply, **sums)
        self._reply, self._goes_on = reply, isinstance(event, log.Replied) and event.unfinished
        if not self._goes_on:
            if reply.text.strip() or reply.reasoning or reply.sources or reply.attachments:
                self._put(reply)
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
        if kept := self._calls.get(id):  # A later turn takes it up, once it has been decided.
            place |= {it: getattr(kept, it) for it in ("decision", "decided_by", "summary")}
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
        total, used = self._usage, charge.usage
        price = None if total.cost is None else charge.cost
        tokens = total.input_tokens + used.input_tokens, total.output_tokens + used.output_tokens
        self._usage = Totals(*tokens, None if price is None else price + (total.cost or 0))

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
        blocked = state.turns and getattr(state.turns[-1].ended, "error_type", "") == "Blocked"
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
            resumable=self.stalled or (phase == "error" and not blocked),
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
        self.retry, self.retry_in = 0, 0.0
        self.output: dict[str, str] = {}
        """Live output by call id. Only a running call has a key, so a stopped one adds nothing."""

    def add(self, event: LiveEvent) -> None:
        if type(event) is live.TextDelta:
            self.text.append(event.text)
        elif type(event) is live.ReasoningDelta:
            self.reasoning.append(event.text)
        elif type(event) is live.HostedProgress:
            self.hosted[f"live-{event.call.id}"] = event.call
        elif type(event) is live.Retrying:
            self.discard_reply()
            self.retry, self.retry_in = event.attempt, event.delay
        elif isinstance(event, live.OutputDelta | live.ChildEvent) and event.call_id in self.output:
            more = event.text if isinstance(event, live.OutputDelta) else _as_output(event)
            text = self.output[event.call_id] + more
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
    """What a sub-agent, at any depth, says and calls."""
    if isinstance(event, live.ChildEvent):
        return _as_output(event.event)
    if isinstance(event, log.CallStarted):
        return f"\n→ {event.name}\n"
    return event.text if isinstance(event, live.TextDelta) else ""
