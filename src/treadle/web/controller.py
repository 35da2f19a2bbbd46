"""What a person can do in a chat. Each action is logged, and its turn runs in the background."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import msgspec

from treadle.agent import Agent
from treadle.concurrency.callbacks import resolved
from treadle.errors import ApprovalClosed, ConfigError, unknown_name
from treadle.prompts.messages import user_message
from treadle.runtime import Session
from treadle.sessions import SessionState
from treadle.types import CallId, PluginEvent, Principal, Text
from treadle.types.data import new_id
from treadle.web.snapshot import Show
from treadle.web.store import ChatStore

Action = Callable[[Session[Any], Any], Any]
"""An app's own action, sync or async. It gets the session, and the input that was given."""


class ChatController:
    """One person's chat. Its `store` follows the session only inside `async with`."""

    def __init__(
        self,
        agent: Agent[Any],
        session: str | None = None,
        *,
        principal: Principal | None = None,
        show: Show | None = None,
        actions: Mapping[str, Action] | None = None,
        error_texts: bool = True,
    ) -> None:
        """Without `error_texts`, a turn that failed does not say why."""
        self.session = agent.session(session or new_id(), principal=principal)
        self.store = ChatStore(agent, show, error_texts)
        self._agent = agent
        self._actions = actions or {}

    async def __aenter__(self) -> Self:
        await self.store.load(self.session)
        self.store.follow(self.session)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.store.aclose()

    async def run(self, prompt: Any, *, id: str | None = None) -> str:
        """Queue a message for the next turn. One whose `id` is already logged is ignored."""
        return await self.session.send(prompt, id=id, surface="web")

    async def steer(self, prompt: Any, *, id: str | None = None) -> str:
        """Like `run`, but a running turn takes the message at its next step."""
        return await self.session.steer(prompt, id=id, surface="web")

    async def abort(self) -> None:
        """Cancel the running turn."""
        await self.session.cancel()

    async def reset(self) -> None:
        """Stop the turn, and move to a new session. The old one stays in the store."""
        await self.abort()
        self.session = self._agent.session(new_id(), principal=self.session.principal)
        await self.__aenter__()

    async def revise(self, message: str, text: str | None, id: str) -> int:
        """Run a message's turn again in the new session `id`, with any `text` for its own.

        That is a fork, so it repeats no effect unasked. Returns the turn's number.
        """
        state = await self.session.state()
        turn = state.turn_of.get(message)
        if not (turn and turn.input.message) or turn.input.scheduled:
            raise ConfigError(f"{message!r:.100} is no message of a turn that the user began.")
        prompts = {}
        for key in [key for key, taker in state.turn_of.items() if taker is turn]:
            parts: list[Any] = list(said.parts) if (said := state.inputs[key].message) else []
            if key == message and text is not None:
                parts = [it for it in parts if type(it) is not Text] + [text] * bool(text.strip())
            elif state.inputs[key].blocked is not None:  # The log has only a stand-in for it.
                continue
            prompts[key] = user_message(parts)
        if message not in prompts:
            raise ConfigError("A check blocked this message, so it was not saved. Edit it instead.")
        if state.turn:  # Or both sessions might have the same effect.
            await self.abort()
        number = next(number for number, each in enumerate(state.turns) if each is turn)
        copy = await self.session.fork(number, id=id)
        for key, prompt in prompts.items():
            await copy.steer(prompt, id=key, surface="web")  # The first starts the turn.
        return number

    async def approve(self, id: str, *, by: str | None = None) -> None:
        """Approve a request, and carry its turn on."""
        await self.session.decide(id, True, by=by, go_on=True)

    async def reject(self, id: str, reason: str = "", *, by: str | None = None) -> None:
        """Reject a request, and carry its turn on. The model is told the reason."""
        await self.session.decide(id, False, by=by, reason=reason, go_on=True)

    async def claim(self, id: str, client: str, seconds: float | None = None) -> bool:
        """Whether this client may run a request's tool. One with a side effect goes to only one.

        With `seconds`, the client counts as gone unless it claims again within that time. The
        next claim then stops the turn, and the call's outcome is unknown. 0 says so at once.
        """
        is_repeatable = self.store.transcript.tools.is_repeatable

        def grant_if_free(state: SessionState) -> list[PluginEvent]:
            request = next((r for r in state.pending if r.id == id and r.kind == "answer"), None)
            if not request:
                raise ApprovalClosed(f"The request {id!r:.100} does not wait for an answer.")
            held = _grant_of(state, id)
            if is_repeatable(request.tool) or (held and held.client != client):
                return []
            new = Grant(client, request.call_id, None if seconds is None else time.time() + seconds)
            return [] if new == held else [PluginEvent(f"claim {id}", msgspec.to_builtins(new))]

        await self.session.note(grant_if_free)
        grant = _grant_of(await self.session.state(), id)
        if grant and grant.lapsed:
            await self.abort()
            return False
        return not grant or grant.client == client

    async def answer(self, id: str, result: Any) -> None:
        """Hand in the result of a tool that the client runs, or the answer to a question."""
        result = "" if result is None else result
        try:
            await self.session.decide(id, True, answer=result, go_on=True)
        except ApprovalClosed:
            # The turn was stopped while the client ran it, so this settles what came of it.
            state = await self.session.state()
            if not ((grant := _grant_of(state, id)) and grant.is_unanswered(state)):
                raise
            await self.resolve(grant.call_id, result)

    async def resolve(self, id: str, result: Any, *, by: str | None = None) -> None:
        """Say what came of a call whose outcome is unknown."""
        await self.session.resolve(id, result, by=by)

    async def resume(self) -> None:
        """Carry on a turn that failed, or that a crash left open."""
        self.session.resume_later()

    async def act(self, name: str, input: Any = None) -> Any:
        """Run one of the app's actions, or a plugin's slash command, and return what it gives."""
        if action := self._actions.get(name):
            return await resolved(action(self.session, input))
        if not (command := self._agent.commands.get(name)):
            raise ConfigError(unknown_name("action", name, [*self._actions, *self._agent.commands]))
        if not isinstance(input, str | None):
            raise ConfigError(f"The command {name!r} takes text.")
        return await resolved(command.run(self.session, input or ""))


class Grant(msgspec.Struct):
    """Which client runs a call that has a side effect. The log grants each call to one."""

    client: str
    call_id: CallId
    until: float | None
    """When the client counts as gone, unless it has claimed the call again."""

    @property
    def lapsed(self) -> bool:
        return self.until is not None and time.time() >= self.until

    def is_unanswered(self, state: SessionState) -> bool:
        call = state.turn.open.get(self.call_id) if state.turn else None
        if call:
            return not (call.resolved or call.approvals[-1].decision)
        return self.call_id in state.unknown


def _grant_of(state: SessionState, id: str) -> Grant | None:
    return msgspec.convert(state.plugin_data.get(f"claim {id}"), Grant | None)
