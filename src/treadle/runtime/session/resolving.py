"""Someone says what came of a call whose outcome is open."""

from typing import Any

from treadle.errors import ConfigError, SessionBusy, unknown_name
from treadle.runtime.calls.approvals import check_reply
from treadle.runtime.calls.audit import audit_ending
from treadle.runtime.runtime import Runtime
from treadle.sessions import SessionState
from treadle.sessions.effects import EffectRecord, unfinished, with_open_children
from treadle.sessions.log import Log
from treadle.tools import NOT_DONE
from treadle.tools.results import to_content
from treadle.types import CallId, CallResolved, CallStarted


async def resolve(runtime: Runtime, own: Log, call_id: CallId, result: Any, by: str) -> None:
    """Settle the call in this log, and in that of any sub-agent which is not done with it."""
    await runtime.start()
    done = result is not NOT_DONE
    content = to_content(result if done else "This call had no effect.")
    logs = [each async for each in with_open_children(own)]
    calls = {id: started for each in logs for id, started in _open_calls(each.state).items()}
    if not (started := calls.get(call_id)):
        raise ConfigError(unknown_name("open call", call_id, calls))
    for request in own.state.turn.waits if own.state.turn and done else ():
        if request.kind == "outcome" and request.call_id == call_id:
            check_reply(request, content)
    if not done and not any(call_id in each.state.guards for each in logs):
        if not (claim := await own.store.claim(own.id)):
            raise SessionBusy(f"The call {call_id!r} may still be running. Cancel its turn first.")
        await own.store.release(claim)
    resolved = CallResolved(call_id, content, by, done)
    attempts = [call_id] + [
        id
        for id, guard in own.state.guards.items()
        if guard.repeatable and guard.started.idempotency_key == started.idempotency_key
    ]

    def if_open(state: SessionState) -> list[CallResolved]:
        if call_id not in _open_calls(state):
            raise ConfigError(f"The call {call_id!r} has just been settled by someone else.")
        return [resolved]

    await audit_ending(runtime, own, started, resolved, "resolve")
    for each in logs:
        if call_id in _open_calls(each.state):
            await each.append_if(if_open)
    if started.effect and not done:
        await EffectRecord(runtime.counters, started.effect).remove(*attempts)


def _open_calls(state: SessionState) -> dict[CallId, CallStarted]:
    guarded = [guard.started for guard in state.guards.values() if guard.kind != "finished"]
    return {started.call_id: started for started in (*guarded, *unfinished(state))}
