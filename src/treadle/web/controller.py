"""What a person can do in a chat. Each action is logged, and its turn runs in the background."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from treadle.agent import Agent
from treadle.errors import ApprovalClosed, ConfigError, LimitReached, ModelError, unknown_name
from treadle.runtime import Session
from treadle.runtime.host import logger, resolved
from treadle.sessions import SessionState
from treadle.sessions.log import Log
from treadle.types import PluginEvent, Principal
from treadle.types.ids import new_id
from treadle.web.snapshot import Show
from treadle.web.store import ChatStore
from treadle.web.toolbox import Toolbox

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
    ) -> None:
        self.session = agent.session(session or new_id(), principal=principal)
        self.store = ChatStore(agent, show)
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

    async def claim(self, id: str, client: str) -> bool:
        """Whether this client may run a request's tool. One with a side effect goes to only one."""
        await self.session.state()  # Refuses a stranger.
        log, mark = Log(self.session.store, self.session.id), f"claim {id}"
        tools = Toolbox(self._agent.runtime)

        def if_first(state: SessionState) -> list[PluginEvent]:
            request = next((r for r in state.pending if r.id == id and r.kind == "answer"), None)
            if not request:
                raise ApprovalClosed(f"The request {id!r:.100} does not wait for an answer.")
            needless = mark in state.plugin_data or tools.is_repeatable(request.tool)
            return [] if needless else [PluginEvent(mark, client)]

        await log.refresh()
        await log.append_if(if_first)
        return bool(log.state.plugin_data.get(mark, client) == client)

    async def answer(self, id: str, result: Any) -> None:
        """Hand in the result of a tool that the client runs."""
        await self.session.decide(id, True, answer="" if result is None else result, go_on=True)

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
