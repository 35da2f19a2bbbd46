"""How each event changes a session's state.

History changes only on the writer's events, so what a request held can be rebuilt exactly,
whatever others appended while it was under way.

Each `_on_` function folds the kind of event that it is annotated with.
"""

from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from treadle.sessions.state import ApprovalState, CallState, Guard, Kept, SessionState, TurnState
from treadle.types import events as log
from treadle.types.data import CallId
from treadle.types.messages import Content, Message, Text, ToolCall, ToolResult, media_in
from treadle.types.reply import Reply
from treadle.types.settings import Setup

SETTLED = "settled"
"""The source of the reminder that tells the model of `SessionState.settled`."""
_SCHEDULED = "[The program scheduled this message earlier. The user has not just written it.]\n"


def fold(events: Iterable[log.Event], state: SessionState | None = None) -> SessionState:
    """Add numbered events to a state, or to an empty one."""
    state = state or SessionState()
    for event in events:
        if change := _TURN_CHANGES.get(type(event)):
            assert state.turn, f"Event {event.seq} belongs to no turn."
            change(state, state.turn, event)
        else:
            _SESSION_CHANGES[type(event)](state, event)
        state.seq, state.last_id = event.seq, event.id
    return state


def _on_session_started(state: SessionState, event: log.SessionStarted) -> None:
    state.started = event


def _on_input_queued(state: SessionState, event: log.InputQueued) -> None:
    state.queue[event.id] = state.inputs[event.id] = event
    state.scheduled.pop(event.id, None)
    if not ((turn := state.turn) and turn.undecided and not turn.stop):
        return
    undecided = [it for it in turn.approvals.values() if not (it.decision or it.answered_by)]
    undecided = [it for it in undecided if event.answers in (None, it.asked.request.id)]
    ways = {it.asked.request.on_message for it in undecided}
    if ways == {"answer"} and event.message and event.principal in (None, turn.input.principal):
        for each in undecided:
            each.answered_by = event.id
        turn.input = replace(turn.input, own_model=event.own_model or turn.input.own_model)
    elif ways == {"keep"} or not event.request:  # A decision withdraws nobody else's request.
        for each in undecided:
            if each.asked.request.on_message == "keep" and each.asked.binding:
                call = turn.open[each.asked.call_id]
                state.kept[each.asked.request.id] = Kept(each, call, turn.input)
        turn.stop = "withdrawn"
        _dismiss(state, turn.input.id, event.principal.id if event.principal else "program")


def _on_seeded(state: SessionState, event: log.Seeded) -> None:
    """Each message stands in the transcript as the events that would have made it."""
    for number, message in enumerate(event.messages):
        id, at, seq = f"{event.id}-{number}", event.at, event.seq
        results = [part for part in message.parts if type(part) is ToolResult]
        ends = tuple(
            log.CallFinished(CallId(f"{id}-{place}"), it.name, "ok", it.content, at=at)
            for place, it in enumerate(results)
        )
        said = log.InputQueued(message, id=id, at=at, seq=seq)
        replied = log.Replied(Reply(message.parts), id=id, at=at, seq=seq)
        _add(state, message, ends or (said if message.role == "user" else replied))


def _on_input_scheduled(state: SessionState, event: log.InputScheduled) -> None:
    state.scheduled[event.input.id], state.inputs[event.input.id] = event, event.input


def _on_due_noted(state: SessionState, event: log.DueNoted) -> None:
    """It is for the store's index alone."""


def _on_signalled(state: SessionState, event: log.Signalled) -> None:
    state.signals[event.id] = state.unread_signals[event.id] = event
    _end_waits(state, "signal", lambda request: request.arguments["name"] == event.name)


def _on_signal_taken(state: SessionState, event: log.SignalTaken) -> None:
    state.received[event.step] = state.unread_signals.pop(event.signal_id)


def _end_waits(state: SessionState, kind: str, test: Callable[[log.Pending], bool]) -> None:
    """What these requests wait for has come, which counts as their decision."""
    for each in state.turn.approvals.values() if state.turn else ():
        if (request := each.asked.request).kind == kind and not each.decision and test(request):
            each.decision = log.ApprovalDecided(request.id, True, kind)


def _on_restarted(state: SessionState, turn: TurnState, event: log.Restarted) -> None:
    turn.restarted, turn.keyed = event, {}
    turn.steps, turn.tokens, turn.counted_from = 0, 0, event.seq


def _on_input_resent(state: SessionState, event: log.InputResent) -> None:
    if state.resend_goes_on(event.input_id):
        state.cancelled.discard(event.input_id)
        if turn := state.turn_of.get(event.input_id):
            turn.resent = True


def _on_cancel_asked(state: SessionState, event: log.CancelAsked) -> None:
    turn = state.turn
    done_for = turn and turn.paused and turn.stop == "withdrawn"
    if event.input_id and (
        state.scheduled.pop(event.input_id, None) or state.kept.pop(event.input_id, None)
    ):
        input_id = event.input_id
    elif turn and not done_for and event.input_id in (None, turn.input.id):
        turn.stop, input_id = "cancelled", turn.input.id
    elif state.resent and not event.input_id:
        input_id = state.next_input.id
    elif input_id := event.input_id or next(iter(state.queue), ""):
        state.cancelled.add(input_id)
    if input_id and (event.by or not event.input_id):
        _dismiss(state, input_id, event.by)


def _dismiss(state: SessionState, input_id: str, by: str) -> None:
    state.dismissed.setdefault(input_id, by)
    if turn := state.turn_of.get(input_id):
        turn.resent = False


def _on_approval_decided(state: SessionState, event: log.ApprovalDecided) -> None:
    turn, kept = state.turn, state.kept.get(event.request_id)
    request = kept.approval if kept else turn.approvals.get(event.request_id) if turn else None
    if not request or request.decision:
        return
    request.decision = event
    if event.approved and request.asked.request.kind == "approval":
        state.approved.add(request.asked.call_id)
    call = kept.call if kept else turn.open.get(request.asked.call_id) if turn else None
    if call and event.arguments and request.asked.binding:
        call.requested = call.requested or call.call
        call.call = replace(call.call, arguments=(call.call.arguments or {}) | event.arguments)


def _on_call_resolved(state: SessionState, event: log.CallResolved) -> None:
    _end_waits(state, "outcome", lambda request: request.call_id == event.call_id)
    if guard := state.guards.pop(event.call_id, None):
        if event.by:  # With no name, a sub-agent's repeat has finished, and the model knows.
            state.settled.append((guard.started, event))
        if guard.turn:
            _replace_result(guard.turn, event)
        if guard.repeatable:
            _drop_attempts(state, guard.started)
    elif state.turn and (call := state.turn.open.get(event.call_id)):
        call.resolved = event


def _replace_result(turn: TurnState, event: log.CallResolved) -> None:
    """From now on, the turn's `Result` gives the resolution as the call's result."""
    for place, old in enumerate(turn.results):
        if old.call_id == event.call_id:
            new = turn.results[place] = log.CallFinished(
                old.call_id, old.name, event.outcome, event.content, id=event.id, at=event.at
            )
            if call := next((it for it in turn.keyed.values() if it.id == new.call_id), None):
                call.finished = new
            elif turn.input.call and not turn.replies:
                turn.text = new.text


def _drop_attempts(state: SessionState, settled: log.CallStarted) -> None:
    """Attempts under one idempotency key are one effect, so they are settled together."""
    for id, guard in list(state.guards.items()):
        if guard.repeatable and guard.started.idempotency_key == settled.idempotency_key:
            del state.guards[id]


def _on_plugin_event(state: SessionState, event: log.PluginEvent) -> None:
    state.plugin_data[event.name] = event.data


def _on_turn_started(state: SessionState, event: log.TurnStarted) -> None:
    if state.turns:
        state.turns[-1].resent = False
    queued = state.queue[event.input_id]
    state.turn = TurnState(queued, event.seq, state.agent_for(queued))
    state.turns.append(state.turn)
    if event.input_id in state.cancelled:
        state.turn.stop = "cancelled"


def _on_turn_resumed(state: SessionState, event: log.TurnResumed) -> None:
    turn = state.turn = state.turns[-1]
    if turn.ended:
        turn.ended, turn.reminders, turn.handoffs = None, {}, 0
        turn.steps, turn.tokens, turn.counted_from = 0, 0, event.seq
        dismissed = turn.input.id in state.dismissed
        turn.stop = (turn.stop or "cancelled") if dismissed else None
        unfinished = turn.results and turn.results[-1].outcome in ("not_run", "interrupted")
        if turn.input.call and not turn.input.request and unfinished and not dismissed:
            turn.results, turn.answered = [], False
            _take_call(turn, turn.input.call, event)
    turn.paused, turn.resent = (), False


def _on_settings_changed(state: SessionState, event: log.SettingsChanged) -> None:
    if state.setup is None or _prefix(state.setup) != _prefix(event.setup):
        state.stale_before = len(state.history)
    state.setup = event.setup


def _prefix(setup: Setup) -> tuple[object, ...]:
    strategy = setup.strategy or setup.model.strategy
    settings = setup.model.settings | setup.settings
    raw = map((settings.options or {}).get, ("tools", "system"))
    added = settings.web_search or False, tuple(settings.hosted_tools or ()), *raw
    return setup.system, setup.preamble, setup.tools, setup.output_schema, strategy, added


def _on_tools_revealed(state: SessionState, event: log.ToolsRevealed) -> None:
    state.revealed = state.revealed.union(event.names)


def _on_compacted(state: SessionState, event: log.Compacted) -> None:
    unread = max((at for at, it in enumerate(state.history) if it.role == "assistant"), default=0)
    for place, message in event.replace.items():
        old = state.history[place]
        if state.turn and event.reason == "size":
            kept = media_in(message)
            state.turn.left_out += tuple(part for part in media_in(old) if part not in kept)
        elif state.turn and place >= unread and old.role == "user":
            state.turn.left_out += tuple(part for part in old.parts if part not in message.parts)
        state.history[place] = message
    state.history[: event.drop] = [Message("user", event.summary)] if event.summary else []
    state.stale_before, state.hidden = len(state.history), True
    state.has_media = any(map(media_in, state.history))
    if event.summary:
        state.compacted = event


def _on_spent(state: SessionState, event: log.Spent) -> None:
    turn = state.turns[-1]  # A manual compaction is charged to the turn before it.
    turn.spent.append(event)
    turn.steps += event.step
    turn.tokens += event.charge.usage.total_tokens


def _on_unknown_inherited(state: SessionState, event: log.UnknownInherited) -> None:
    state.inherited.add(event.started.call_id)
    guard = Guard(event.started, _kind(event.guard, event.repeatable), event.repeatable)
    state.guards.setdefault(event.started.call_id, guard)


def _kind(logged: log.GuardKind | None, repeatable: bool) -> log.GuardKind:
    """Format 1 names no kind, and does not tell a read-only call from an idempotent one."""
    return logged or ("unlisted" if repeatable else "reworded")


def _on_input_taken(state: SessionState, turn: TurnState, event: log.InputTaken) -> None:
    queued = state.queue.pop(event.input_id)
    state.turn_of[queued.id] = turn
    turn.answered, turn.final = False, None
    if event.unchecked:
        turn.unchecked[queued.id] = queued
    elif queued.message:
        _add_input(state, queued)
    elif kept := state.kept.pop(queued.request or "", None):
        call = CallState(
            kept.call.id, kept.call.call, (kept.approval,), requested=kept.call.requested
        )
        turn.calls, turn.open[call.id] = {call.id: call}, call
        turn.approvals[kept.approval.asked.request.id] = kept.approval
    elif queued.call:
        _take_call(turn, queued.call, event)


def _on_input_checked(state: SessionState, turn: TurnState, event: log.InputChecked) -> None:
    queued = turn.unchecked.pop(event.input_id)
    queued = replace(queued, message=event.message or queued.message)
    assert queued.message
    questions = [it for it in turn.approvals.values() if it.answered_by == queued.id]
    answer = tuple(part for part in queued.message.parts if isinstance(part, Content))
    for each in questions:
        each.decision = log.ApprovalDecided(each.asked.request.id, True, "the user", "", answer)
    if not questions:
        _add_input(state, queued)


def _add_input(state: SessionState, queued: log.InputQueued) -> None:
    message = queued.message
    assert message
    if queued.scheduled:
        message = Message("user", (Text(_SCHEDULED), *message.parts))
    _add(state, message, queued)


def _on_handed_off(state: SessionState, turn: TurnState, event: log.HandedOff) -> None:
    turn.next_agent = event.agent


def _take_call(turn: TurnState, call: ToolCall, event: log.Event) -> None:
    call_id = CallId(f"call_{event.id}")
    turn.calls = {call_id: CallState(call_id, call)}
    turn.open |= turn.calls


def _on_replied(state: SessionState, turn: TurnState, event: log.Replied) -> None:
    reply = event.reply
    said = reply.text
    text = said or reply.refusal or ""
    turn.text, turn.unfinished = turn.text + text if turn.unfinished else text, event.unfinished
    turn.replies.append(event)
    if reply.reasoning_reset:
        state.stale_before = len(state.history)
    turn.steps += 1
    turn.tokens += reply.usage.total_tokens
    turn.calls = {}
    for id, call in zip(event.call_ids, reply.tool_calls, strict=True):
        turn.calls[id] = turn.open[id] = CallState(id, call)
    turn.answered = not turn.calls and not event.unfinished
    if turn.calls or said.strip() or reply.finish_reason == "pause" or reply.images:
        _add(state, Message("assistant", reply.parts, reply.origin), event)
    elif reply.refusal:
        _add(state, Message("assistant", reply.refusal), event)


def _on_interrupted(state: SessionState, turn: TurnState, event: log.Interrupted) -> None:
    _add(state, Message("assistant", event.text), event)
    turn.text, turn.unfinished = turn.text + event.text if turn.unfinished else event.text, True


def _on_reminded(state: SessionState, turn: TurnState, event: log.Reminded) -> None:
    _add(state, Message("user", event.text), event)
    turn.reminders[event.source] = turn.reminders.get(event.source, 0) + 1
    turn.answered, turn.final = False, None
    if event.source == SETTLED:
        del state.settled[0]


def _on_approval_asked(state: SessionState, turn: TurnState, event: log.ApprovalAsked) -> None:
    request = turn.approvals[event.request.id] = ApprovalState(event)
    if event.request.kind == "signal":  # It may have come while this was being written.
        names = {signal.name for signal in state.unread_signals.values()}
        _end_waits(state, "signal", lambda it: it.arguments["name"] in names)
    elif event.request.kind == "outcome" and event.call_id == event.request.call_id:
        if event.call_id not in state.guards:
            _end_waits(state, "outcome", lambda it: it.call_id == event.call_id)
        return  # Its call has finished.
    call = turn.open[event.call_id]
    if event.request.call_id == call.id and event.request.kind != "approval" and call.approvals:
        last = call.approvals[-1]  # A wait whose time has been changed replaces the one before it.
        last.decision = last.decision or log.ApprovalDecided(last.asked.request.id, False, "")
    call.approvals += (request,)
    call.awaiting = (event.request.id,)


def _on_call_asked(state: SessionState, turn: TurnState, event: log.CallAsked) -> None:
    call = CallState(event.call_id, event.call, asked=event)
    turn.keyed[event.key] = turn.open[call.id] = call


def _on_call_started(state: SessionState, turn: TurnState, event: log.CallStarted) -> None:
    call = turn.open[event.call_id]
    call.started, call.parked, call.awaiting = event, False, ()
    if call.resolved and not call.resolved.done:  # That was said of the attempt before this one.
        call.resolved = None


def _on_call_parked(state: SessionState, turn: TurnState, event: log.CallParked) -> None:
    call = turn.open[event.call_id]
    call.parked, call.awaiting = True, event.awaiting


def _on_call_finished(state: SessionState, turn: TurnState, event: log.CallFinished) -> None:
    call = turn.open.pop(event.call_id)
    call.finished = event
    turn.results.append(event)
    turn.paused = ()
    state.hidden |= event.full_text is not None
    for request in call.approvals:
        del turn.approvals[request.asked.request.id]
        for id in request.asked.repeats if event.outcome == "ok" else ():
            if (guard := state.guards.get(id)) and guard.kind == "finished":
                del state.guards[id]  # The model can now see such an effect for itself.
    if call.asked:
        pass
    elif turn.input.message or turn.replies:
        _add_results(state, turn)
    elif turn.input.request:
        _add_outcome(state, turn, event)
    else:
        turn.text, turn.answered, turn.calls = event.text, True, {}
    if (started := call.started) and not started.read_only:
        if event.outcome in ("unknown", "interrupted"):
            repeatable = event.outcome == "interrupted"
            kind = _kind(event.guard, repeatable)
            state.guards[call.id] = Guard(started, kind, repeatable, call.call.arguments, turn)
            if call.resolved:  # It was resolved while its writer was finding out.
                _on_call_resolved(state, call.resolved)
        elif event.outcome == "ok" and started.key:
            _drop_attempts(state, started)


def _add_outcome(state: SessionState, turn: TurnState, end: log.CallFinished) -> None:
    """A kept call has had a result in history already, so how it ended comes as user text."""
    said = f"Your earlier call of {end.name} (request {turn.input.request}) no longer waits"
    said = f"{said}. Its outcome is {end.outcome}: {end.text}"
    note = log.Reminded(said, "decided", id=end.id, at=end.at, seq=end.seq)
    _add(state, Message("user", said), note)
    turn.calls = {}


def _add_results(state: SessionState, turn: TurnState) -> None:
    """Results enter history together, once the last call has finished."""
    for call in reversed(turn.calls.values()):  # They mostly finish in order.
        if not call.finished:
            return
    results, ends = [], []
    for call in turn.calls.values():
        assert call.finished
        ends.append(end := call.finished)
        results.append(ToolResult(call.call.id, call.call.name, end.content, end.is_error))
    _add(state, Message("tool", tuple(results)), tuple(ends))
    turn.calls, turn.final = {}, next((end for end in ends if end.value), None)
    if turn.next_agent:
        turn.agent = state.holders[turn.input.agent] = turn.next_agent
        state.handed_at[turn.agent] = len(state.transcript)
        turn.next_agent, turn.final, turn.handoffs = None, None, turn.handoffs + 1


def _add(
    state: SessionState, message: Message, source: log.Event | tuple[log.CallFinished, ...]
) -> None:
    state.history.append(message)
    state.transcript.append(source)
    state.has_media |= bool(media_in(message))


def _on_turn_paused(state: SessionState, turn: TurnState, event: log.TurnPaused) -> None:
    turn.paused, turn.resent, state.stopped_at = event.awaiting, False, event.seq
    state.has_format_1 |= not event.seen


def _on_turn_ended(state: SessionState, turn: TurnState, event: log.TurnEnded) -> None:
    turn.ended, turn.paused = event, ()
    if event.value:
        name, plain = event.value
        turn.text = msgspec.json.decode(plain) if name == "str" else plain
    state.has_format_1 |= not event.seen
    turn.resent &= event.status != "completed"
    state.turn, state.stopped_at = None, event.seq


_CHANGES = [(it.__annotations__, it) for name, it in globals().items() if name.startswith("_on_")]
_TURN_CHANGES = {takes["event"]: change for takes, change in _CHANGES if "turn" in takes}
_SESSION_CHANGES = {takes["event"]: change for takes, change in _CHANGES if "turn" not in takes}
