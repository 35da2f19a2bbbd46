"""What a person can do in a chat. Each action is logged, and its turn runs in the background."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from treadle.agent import Agent
from treadle.errors import ApprovalClosed, ConfigError, LimitReached, ModelError, unknown_name
from treadle.runtime import Session
from treadle.runtime.host import logger, resolved
from treadle.types import Principal
from treadle.types.ids import new_id
from treadle.web import claims
from treadle.web.snapshot import Show
from treadle.web.store import ChatStore

Action = Callable[[Session[Any], Any], Any]
"""An app's own action, sync or async. It gets the session, and the input that was given."""


class ChatController:
    """Inside `async with`, its `store` follows the session. The actions work outside it too."""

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
        """Without `error_texts`, a turn that failed shows only the type of its error."""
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
        await self.session.cancel()

    async def reset(self) -> None:
        """Stop the turn, and move to a new session. The old one stays in the store."""
        await self.abort()
        self.session = self._agent.session(new_id(), principal=self.session.principal)
        await self.__aenter__()

    async def approve(self, id: str, *, by: str | None = None) -> None:
        await self.session.decide(id, True, by=by, go_on=True)

    async def reject(self, id: str, reason: str = "", *, by: str | None = None) -> None:
        await self.session.decide(id, False, by=by, reason=reason, go_on=True)

    async def claim(self, id: str, client: str, seconds: float | None = None) -> bool:
        """Whether this client may run a request's tool. One with a side effect goes to only one.

        With `seconds`, the client counts as gone unless it claims again within that time. The
        next claim then stops the turn, and the call's outcome is unknown. 0 says so at once.
        """
        await self.session.state()  # Refuses a stranger.
        log = self._agent.runtime.open(self.session.store, self.session.id, keep=True).log
        grant = await claims.claim(log, self.store.transcript.tools, id, client, seconds)
        if grant and grant.lapsed:
            await self.abort()
            return False
        return not grant or grant.client == client

    async def answer(self, id: str, result: Any) -> None:
        """Hand in the result of a tool that the client runs."""
        result = "" if result is None else result
        try:
            await self.session.decide(id, True, answer=result, go_on=True)
        except ApprovalClosed:
            # The turn was stopped while the client ran it, so this settles what came of it.
            state = await self.session.state()
            if not ((grant := claims.grant_of(state, id)) and grant.is_unanswered(state)):
                raise
            await self.resolve(grant.call_id, result)

    async def resolve(self, id: str, result: Any, *, by: str | None = None) -> None:
        """Say what came of a call whose outcome is unknown."""
        await self.session.resolve(id, result, by=by)

    async def resume(self) -> None:
        """Carry on a turn that failed, or that a crash left open."""
        self._agent.runtime.spawn(_resume(self.session))

    async def act(self, name: str, input: Any = None) -> Any:
        """Run one of the app's actions, or a plugin's slash command, and return what it gives."""
        if action := self._actions.get(name):
            return await resolved(action(self.session, input))
        if not (command := self._agent.commands.get(name)):
            raise ConfigError(unknown_name("action", name, [*self._actions, *self._agent.commands]))
        if not isinstance(input, str | None):
            raise ConfigError(f"The command {name!r} takes text.")
        return await resolved(command.run(self.session, input or ""))


async def _resume(session: Session[Any]) -> None:
    try:
        with suppress(ModelError, LimitReached):  # The log has them, so the chat shows them.
            await session.resume()
    except Exception:
        logger.exception("Session %s could not be resumed", session.id)
