"""A request is a function of the log, so any past one can be built again."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from treadle.errors import StoreError
from treadle.models import Model, Request, ScriptedModel
from treadle.sessions import SessionState, fold
from treadle.types import Event, Replied
from treadle.types.settings import Setup


def build_request(
    state: SessionState,
    setup: Setup,
    forced_tool: str | None,
    agent: str = "",
    memo: dict[Any, Any] | None = None,
) -> Request:
    return Request(
        messages=[*setup.preamble, *state.history],
        system=setup.system,
        tools=setup.tools,
        forced_tool=forced_tool,
        output_schema=setup.output_schema,
        strategy=setup.strategy,
        settings=setup.settings,
        stale_before=state.stale_before and len(setup.preamble) + state.stale_before,
        agent=agent,
        memo=memo,
    )


def past_request(events: Sequence[Event], step: int) -> tuple[Model, Request]:
    """The model and request of a session's step, counted from 1. `model.prepare` encodes it."""
    replies = [event for event in events if type(event) is Replied]
    if not 1 <= step <= len(replies):
        raise StoreError(f"There is no step {step}: the session has {len(replies)}.")
    replied = replies[step - 1]
    state = fold(events[: replied.seq - 1])
    assert state.setup and state.started
    request = build_request(state, state.setup, replied.forced_tool, state.started.agent)
    ref = state.setup.model
    model = Model.from_ref(ref) if ref.protocol else Model(_absent_adapter(ref.name))
    return model.replace(strategy=ref.strategy, **asdict(ref.settings)), request


def _absent_adapter(name: str) -> ScriptedModel:
    """An adapter is code, which a log does not hold. This one can show a request, and no more."""
    adapter = ScriptedModel()
    adapter.name = name
    return adapter
