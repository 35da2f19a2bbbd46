"""A server's tool, and the tool that finds those which are not offered at first."""

import asyncio
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from treadle.errors import OutcomeUnknown, ToolError
from treadle.plugins.kit import Ranking, call_maybe_async, note_kept
from treadle.plugins.mcp.questions import CANCEL, Wait
from treadle.plugins.mcp.remote import Remote, RemoteError, Request, SignInNeeded
from treadle.runtime import Turn
from treadle.tools import NOT_DONE, Context, ProxyTool, Tool
from treadle.types import Content

if TYPE_CHECKING:
    import mcp_types

_FOUND = 5
_MAX_ROUNDS = 10
_PAUSE_SECONDS = 0.25


class RemoteTool(ProxyTool):
    """Policies judge a call with its defaults. The server is sent only what was given."""

    def __init__(self, remote: Remote, listed: "mcp_types.Tool", **facts: Any) -> None:
        description = listed.description or listed.title or ""
        super().__init__(
            f"{remote.server.name}.{listed.name}", description, listed.input_schema, **facts
        )
        self.remote, self.listed, self.facts = remote, listed, facts
        self.is_extra = listed.name in remote.listing.extras
        self.data_schema = listed.output_schema

    @property
    def origin(self) -> str:
        return repr(self.remote.server)

    def plain(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().plain(_given(arguments))

    async def execute(self, arguments: dict[str, Any], context: Context) -> Any:
        name, given = self.listed.name, _given(arguments)
        request = Request(context.call_id, name, given, self.is_extra, context.output)
        outcome = Wait.of(context) or await self._send(request, context)
        while isinstance(wait := outcome, Wait):
            if not wait.round:
                wait.round = 1
                await wait.record(context)
            outcome = await self._go_on(wait, request, context)
            if isinstance(outcome, Wait):
                outcome.round, outcome.agreed = wait.round + 1, wait.agreed
                await outcome.record(context)
        return outcome

    async def find_outcome(self, arguments: dict[str, Any], context: Context) -> Any:
        """A call that is withdrawn while it waits for the user has a known outcome."""
        wait = Wait.of(context)
        if wait and Turn.of(context).progress.open[context.call_id].parked:
            ended: list[Content] | Wait = wait
            try:
                while isinstance(ended, Wait) and ended.kind == "held":
                    ended = await self._remote_for(context).answer(context.call_id, CANCEL)
            except ToolError as error:
                if isinstance(error, OutcomeUnknown) and not isinstance(error, RemoteError):
                    return await super().find_outcome(arguments, context)
            if not isinstance(ended, Wait):
                return ended
            if not wait.agreed:
                return NOT_DONE
        return await super().find_outcome(arguments, context)

    async def _go_on(self, wait: Wait, request: Request, context: Context) -> list[Content] | Wait:
        if wait.round > _MAX_ROUNDS and wait.kind != "held":
            failure = RemoteError if wait.agreed or wait.state else ToolError
            raise failure(f"{self.origin} still wanted more after {_MAX_ROUNDS} rounds")
        answers = await wait.ask(self.remote.server.name, context)
        accepted = [it["action"] == "accept" for it in answers.values()]
        if wait.kind == "refused":
            if not all(accepted):
                why = " ".join(it["message"] for it in wait.questions.values())
                raise ToolError(
                    f"{self.origin} needs the user to visit a link, which was not done: {why}"
                )
            return await self._send(
                replace(request, answers=wait.answers, state=wait.state), context
            )
        wait.agreed |= any(accepted) or not answers
        try:
            if wait.kind == "held":
                return await self._remote_for(context).answer(request.id, answers[""])
            await asyncio.sleep(0 if answers else _PAUSE_SECONDS)
            return await self._send(replace(request, answers=answers, state=wait.state), context)
        except RemoteError as error:  # With no consent, a server's error is its refusal.
            raise (error if wait.agreed else ToolError(str(error))) from None

    async def _send(self, request: Request, context: Context) -> list[Content] | Wait:
        remote = self._remote_for(context)
        try:
            outcome = await remote.call(request)
        except SignInNeeded as needed:
            if not remote.signs_in:
                return await self._send(request, context)
            owner = context.principal.id if context.principal else None
            if folder := remote.config.accounts().folder(owner):
                await note_kept(Turn.of(context).shared_store, owner, folder)
            url = await remote.sign_in(needed.challenge)
            question = {"message": f"Sign in to {remote.server.name}.", "url": url}
            outcome = Wait("refused", {"": question})
        if isinstance(outcome, Wait) and outcome.kind == "refused":  # It is sent again as it was.
            outcome.answers, outcome.state = request.answers or {}, request.state
        return outcome

    def _remote_for(self, context: Context) -> Remote:
        root = self.remote.root
        return root.holding(context.call_id) or root.of(context.principal, calling=True)


class SearchMcpTools(Tool):
    """Find more tools by keywords or by name. Those that are found can then be called."""

    read_only = granted = True

    async def run(self, query: str, context: Context) -> str:
        """
        Args:
            query: A few words on what the tool should do, such as "create issue".
        """
        turn = Turn.of(context)
        tools = [tool for tool in turn.tools() if isinstance(tool, RemoteTool) and tool.deferred]
        if not (found := await call_maybe_async(_best, query, tools)):
            names = ", ".join(tool.name for tool in tools[:100]) or "none"
            return f"No tool matches. Try other words, or one of these names: {names}."
        await turn.reveal(*(tool.name for tool in found))
        lines = [f"- {tool.name}: {' '.join(tool.description.split())[:200]}" for tool in found]
        return "\n".join(["You can now call these tools:", *lines])


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A default that nobody gave would turn a partial update into an erasure."""
    return getattr(arguments, "sent", arguments)


def _best(query: str, tools: list[RemoteTool]) -> list[RemoteTool]:
    names = set(re.findall(r"[^\s,]+", query))
    if named := [tool for tool in tools if tool.name in names]:
        return named
    ranking = Ranking[RemoteTool]()
    for tool in tools:  # The name is there twice, since it says more than the description.
        ranking.add(tool, f"{tool.name} {tool.name} {tool.description}")
    return ranking.search(query)[:_FOUND]
