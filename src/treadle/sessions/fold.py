"""How each event changes a session's state.

History changes only on the writer's events, so what a request held can be rebuilt exactly,
whatever others appended while it was under way.
"""

from collections.abc import Callable, Iterable
from typing import Any

from treadle.sessions.state import CallState, RequestState, SessionState, TurnState
from treadle.types import events as log
from treadle.types.ids import CallId
from treadle.types.messages import Message, ToolResult
from treadle.types.settings import Setup

SETTLED = "settled"
"""The source of the reminder that tells the model of `SessionState.settled`."""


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


def _session_started(state: SessionState, event: log.SessionStarted) -> None:
    state.started = event


def _input_queued(state: SessionState, event: log.InputQueued) -> None:
    state.queue[event.id] = state.inputs[event.id] = event
    if (turn := state.turn) and turn.undecided:
        turn.stop = turn.stop or "withdrawn"


def _cancel_asked(state: SessionState, event: log.CancelAsked) -> None:
    turn = state.turn
    done_for = turn and turn.paused and turn.stop == "withdrawn"
    if turn and not done_for and event.input_id in (None, turn.input.id):
        turn.stop = "cancelled"
    elif input_id := event.input_id or next(iter(state.queue), None):
        state.cancelled.add(input_id)


def _approval_decided(state: SessionState, event: log.ApprovalDecided) -> None:
    if state.turn and (request := state.turn.requests.get(event.request_id)):
        request.decision = request.decision or event
        if request.decision.approved and request.asked.request.kind == "approval":
            state.approved.add(request.asked.call_id)


def _call_resolved(state: SessionState, event: log.CallResolved) -> None:
    if started := state.unknown.pop(event.call_id, None):
        state.settled.append((started, event))
    elif state.turn and (call := state.turn.calls.get(event.call_id)):
        call.resolved = event


def _plugin_event(state: SessionState, event: log.PluginEvent) -> None:
    state.plugin_data[event.name] = event.data


def _turn_started(state: SessionState, event: log.TurnStarted) -> None:
    state.turn = TurnState(state.queue[event.input_id], event.seq)
    state.turns.append(state.turn)
    if event.input_id in state.cancelled:
        state.turn.stop = "cancelled"


def _turn_resumed(state: SessionState, event: log.TurnResumed) -> None:
    turn = state.turn = state.turns[-1]
    if turn.ended:
        turn.ended, turn.reminders = None, {}
        turn.steps, turn.tokens, turn.counted_from = 0, 0, event.seq
    turn.paused = ()


def _settings_changed(state: SessionState, event: log.SettingsChanged) -> None:
    if state.setup is None or _prefix(state.setup) != _prefix(event.setup):
        state.stale_before = len(state.history)
    state.setup = event.setup


def _prefix(setup: Setup) -> tuple[object, ...]:
    strategy = setup.strategy or setup.model.strategy
    return setup.system, setup.preamble, setup.tools, setup.output_schema, strategy


def _tools_revealed(state: SessionState, event: log.ToolsRevealed) -> None:
    state.revealed = state.revealed.union(event.names)


def _compacted(state: SessionState, event: log.Compacted) -> None:
    for place, message in event.replace.items():
        state.history[place] = message
    state.history[: event.drop] = [Message("user", event.summary)] if event.summary else []
    state.stale_before, state.hidden = len(state.history), True
    if event.summary:
        state.compacted = event


def _spent(state: SessionState, event: log.Spent) -> None:
    turn = state.turns[-1]  # A manual compaction is charged to the turn before it.
    turn.spent.append(event)
    turn.steps += event.step
    turn.tokens += event.charge.usage.total_tokens


def _unknown_inherited(state: SessionState, event: log.UnknownInherited) -> None:
    started = event.started
    state.inherited.add(started.call_id)
    if event.repeatable:
        state.interrupted[started.idempotency_key] = started
    else:
        state.unknown[started.call_id] = started


def _input_taken(state: SessionState, turn: TurnState, event: log.InputTaken) -> None:
    queued = state.queue.pop(event.input_id)
    state.turn_of[queued.id] = turn
    turn.answered = False
    if queued.message:
        _add(state, queued.message, queued)
    elif queued.call:
        call_id = CallId(f"call_{event.id}")
        turn.calls = {call_id: CallState(call_id, queued.call)}


def _replied(state: SessionState, turn: TurnState, event: log.Replied) -> None:
    reply = event.reply
    said = reply.text
    text = said or reply.refusal or ""
    turn.text, turn.unfinished = turn.text + text if turn.unfinished else text, event.unfinished
    turn.replies.append(event)
    turn.steps += 1
    turn.tokens += reply.usage.total_tokens
    turn.calls = {}
    for id, call in zip(event.call_ids, reply.tool_calls, strict=True):
        turn.calls[id] = CallState(id, call)
    turn.answered = not turn.calls and not event.unfinished
    if turn.calls or said.strip() or reply.finish_reason == "pause":
        _add(state, Message("assistant", reply.parts, reply.origin), event)
    elif reply.refusal:
        _add(state, Message("assistant", reply.refusal), event)


def _interrupted(state: SessionState, turn: TurnState, event: log.Interrupted) -> None:
    _add(state, Message("assistant", event.text), event)
    turn.text, turn.unfinished = turn.text + event.text if turn.unfinished else event.text, True


def _reminded(state: SessionState, turn: TurnState, event: log.Reminded) -> None:
    _add(state, Message("user", event.text), event)
    turn.reminders[event.source] = turn.reminders.get(event.source, 0) + 1
    turn.answered = False
    if event.source == SETTLED:
        del state.settled[0]


def _approval_asked(state: SessionState, turn: TurnState, event: log.ApprovalAsked) -> None:
    call = turn.calls[event.call_id]
    request = turn.requests[event.request.id] = RequestState(event)
    call.requests += (request,)
    call.awaiting = (event.request.id,)


def _call_started(state: SessionState, turn: TurnState, event: log.CallStarted) -> None:
    call = turn.calls[event.call_id]
    call.started, call.parked, call.awaiting = event, False, ()


def _call_parked(state: SessionState, turn: TurnState, event: log.CallParked) -> None:
    call = turn.calls[event.call_id]
    call.parked, call.awaiting = True, event.awaiting


def _call_finished(state: SessionState, turn: TurnState, event: log.CallFinished) -> None:
    call = turn.calls[event.call_id]
    call.finished = event
    turn.results.append(event)
    turn.paused = ()
    state.hidden |= event.full_text is not None
    for request in call.requests:
        del turn.requests[request.asked.request.id]
    if started := call.started:
        if event.outcome == "unknown":
            state.unknown[call.id] = started
        elif event.outcome == "interrupted":
            state.interrupted[started.idempotency_key] = started
        elif event.outcome == "ok" and started.key:
            state.interrupted.pop(started.key, None)
    if turn.input.message:
        _add_results(state, turn)
    else:
        turn.text, turn.answered, turn.calls = event.text, True, {}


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
    turn.calls = {}


def _add(
    state: SessionState, message: Message, source: log.Event | tuple[log.CallFinished, ...]
) -> None:
    state.history.append(message)
    state.transcript.append(source)


def _turn_paused(state: SessionState, turn: TurnState, event: log.TurnPaused) -> None:
    turn.paused, state.stopped_at = event.awaiting, event.seq


def _turn_ended(state: SessionState, turn: TurnState, event: log.TurnEnded) -> None:
    turn.ended, turn.paused = event, ()
    state.turn, state.stopped_at = None, event.seq


_SESSION_CHANGES: dict[type[log.Event], Callable[[SessionState, Any], None]] = {
    log.SessionStarted: _session_started,
    log.InputQueued: _input_queued,
    log.CancelAsked: _cancel_asked,
    log.ApprovalDecided: _approval_decided,
    log.CallResolved: _call_resolved,
    log.PluginEvent: _plugin_event,
    log.TurnStarted: _turn_started,
    log.TurnResumed: _turn_resumed,
    log.SettingsChanged: _settings_changed,
    log.ToolsRevealed: _tools_revealed,
    log.Compacted: _compacted,
    log.Spent: _spent,
    log.UnknownInherited: _unknown_inherited,
}
_TURN_CHANGES: dict[type[log.Event], Callable[[SessionState, TurnState, Any], None]] = {
    log.InputTaken: _input_taken,
    log.Replied: _replied,
    log.Interrupted: _interrupted,
    log.Reminded: _reminded,
    log.ApprovalAsked: _approval_asked,
    log.CallStarted: _call_started,
    log.CallParked: _call_parked,
    log.CallFinished: _call_finished,
    log.TurnPaused: _turn_paused,
    log.TurnEnded: _turn_ended,
}
