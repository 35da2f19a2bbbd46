"""One connection to a server, from its handshake to its end. It runs on the home loop."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import httpx2
import mcp_types as types
from mcp import Client
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from treadle.errors import OutcomeUnknown, ToolError
from treadle.plugins.mcp.content import content_of
from treadle.plugins.mcp.extras import EXTRAS, run_extra
from treadle.plugins.mcp.http import Exchange, exchange, http_transport
from treadle.plugins.mcp.leniency import lenient
from treadle.plugins.mcp.questions import Wait
from treadle.plugins.mcp.remote import (
    SIGN_IN,
    Listing,
    Remote,
    RemoteError,
    Request,
    SignInNeeded,
    home,
    logger,
)
from treadle.plugins.mcp.stdio import stdio_transport
from treadle.types import Content

MAX_TOOLS = 10_000
# The SDK, and servers that relay to others, use these for an answer that was lost or unreadable.
_NO_ANSWER = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
)
_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
_ADVICE = {**dict.fromkeys((401, 403), "Check its `headers` or `auth`"), 404: "Check its `url`"}
_LOCKED = Listing(tuple(EXTRAS[SIGN_IN]), extras=[SIGN_IN])


class Flight:
    """A call that has been sent. Up to 2025-11-25, a server asks its questions meanwhile."""

    def __init__(
        self, remote: Remote, id: str, work: Coroutine[Any, Any, list[Content] | Wait]
    ) -> None:
        self._remote, self._id = remote, id
        self._task = asyncio.create_task(work)
        self._asked: asyncio.Future[Wait] = self._task.get_loop().create_future()
        self.answer: asyncio.Future[dict[str, Any]] | None = None
        """Set while the server waits for one."""
        remote.flights[id] = self

    async def ask(self, question: dict[str, Any]) -> types.ElicitResult:
        if self._asked.done():  # It gave up on a question that the user still has before them.
            return types.ElicitResult(action="cancel")
        self.answer = self._task.get_loop().create_future()
        self._asked.set_result(Wait("held", {"": question}))
        try:
            return types.ElicitResult(**await self.answer)
        finally:
            self.answer = None

    @property
    def may_ask(self) -> bool:
        return not (self.answer or self._task.done())

    async def outcome(self, answer: dict[str, Any] | None = None) -> list[Content] | Wait:
        """Its result or its next question, once the server has the answer to its last."""
        if answer:
            self._asked = self._task.get_loop().create_future()
            if self.answer and not self.answer.done():
                self.answer.set_result(answer)
        ends: list[asyncio.Future[Any]] = [self._task, self._asked]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._task.cancel()
            del self._remote.flights[self._id]
            raise
        if not self._task.done():
            return self._asked.result()
        del self._remote.flights[self._id]
        return self._task.result()


class _InputRequired(Exception):
    """Stops the SDK's own loop of questions, which could not outlast this process."""


class Link:
    def __init__(self, remote: Remote) -> None:
        self.usable = True
        self._listing = asyncio.Lock()
        self.failure: asyncio.Future[ToolError | None] = asyncio.get_running_loop().create_future()
        """Set when the handshake is over: why it failed, or `None`."""
        self._remote, self._server, self._config = remote, remote.server, remote.config
        self._calls = 0
        self._ended = asyncio.Event()
        self._why_ended = ""
        self.holder = home.hold(self._hold())
        self.holder.add_done_callback(lambda _: self._fail("the connection was closed"))

    async def call(self, request: Request) -> list[Content] | Wait:
        return await Flight(self._remote, request.id, self._send(request)).outcome()

    async def _send(self, request: Request) -> list[Content] | Wait:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            request.show(f"{message or f'{progress:g}' + (f'/{total:g}' if total else '')}\n")

        exchange.set(sent := Exchange(self._server, call=request.id))
        answers = {key: types.ElicitResult(**it) for key, it in (request.answers or {}).items()}
        more: dict[str, Any] = {"input_responses": answers or None, "request_state": request.state}
        self._calls += 1
        try:
            if request.is_extra:
                result = await run_extra(self._client, request, **more)
            else:
                result = await self._client.call_tool(
                    request.name, request.arguments, progress_callback=on_progress, **more
                )
        except Exception as error:
            if wait := _wait_in(error):
                return wait
            needed = await self._needs_sign_in(error, sent)
            raise needed or self._verdict(error, sent.status) from None
        finally:
            self._calls -= 1
            if not self.usable and not self._calls:
                self._ended.set()
        return content_of(result, self._server)

    async def refresh(self) -> None:
        """List the tools again, unless someone has done so since they last changed."""
        async with self._listing:
            if (changes := self._remote.changes) == self._remote.listed:
                return
            if why := await self.list_again():
                logger.warning("%r keeps its old list of tools: %s", self._server, why)
            self._remote.listed = changes

    async def list_again(self) -> str:
        """Why that failed, or nothing."""
        exchange.set(sent := Exchange(self._server))
        try:
            async with asyncio.timeout(self._config.connect_timeout):
                await self._list()
        except Exception as error:
            if isinstance(error, SessionNotFoundError) or (sent.status == 400 and not self._modern):
                self._end("its session expired")
            return self._explain(error, sent.status)
        return ""

    async def _hold(self) -> None:
        server, why = self._server, ""
        # Files often name the wrong one of the two HTTP transports, or neither.
        ways = ["auto", "sse"] if server.url else ["auto", "legacy"]
        for way in reversed(ways) if server.url and server.type.lower() == "sse" else ways:
            exchange.set(sent := Exchange(server))
            try:
                async with asyncio.timeout(self._config.connect_timeout) as deadline:
                    return await self._serve(way, deadline)
            except Exception as error:
                if self.failure.done():
                    return None
                if needed := await self._needs_sign_in(error, sent):
                    return self._fail(needed)
                why = (server.url and why) or self._explain(error, sent.status)
            # Some older programs die of the request that asks for the newer revision.
            if sent.status not in (400, 404, 405) and not self._why_ended.startswith("it exited"):
                break
        return self._fail(why)

    async def _needs_sign_in(self, error: BaseException, sent: Exchange) -> SignInNeeded | None:
        remote, error = self._remote, _first(error)
        needed = SignInNeeded(f"{self._server!r} needs the user to sign in.")
        if remote.signs_in and isinstance(error, AuthorizationRequiredError):
            needed.challenge = error.challenge
            return needed
        has_key = remote.auth or "authorization" in map(str.lower, self._server.headers)
        if sent.challenge is None or has_key:
            return None
        if not await self._config.accounts().can_sign_in(self._server.url, sent.challenge):
            return None
        remote.root.wants_sign_in = True
        if not remote.listing.known:
            remote.listing = _LOCKED
        return needed

    def _fail(self, why: str | ToolError) -> None:
        self.usable = False
        if isinstance(why, str):
            why = ToolError(f"Cannot connect to {self._server!r}: {why}")
        if not self.failure.done():
            self.failure.set_result(why)

    async def _serve(self, way: str, deadline: asyncio.Timeout) -> None:
        server, remote, limit = self._server, self._remote, self._config.max_message_bytes
        self._ended, self._why_ended, self.usable = asyncio.Event(), "", True
        tls = self._config.tls.get(server.name, True)
        async with Client(
            http_transport(server, limit, remote.auth, tls, self._end, sse=way == "sse")
            if server.url
            else stdio_transport(server, limit, self._end),
            mode="auto" if way == "auto" else "legacy",
            middleware=[_stop_at_questions, partial(lenient, server)],
            elicitation_callback=self._on_question,
            client_info=types.Implementation(name="treadle", version=version("treadle")),
            message_handler=self._on_message,
            cache=None,
            validate_tool_results=False,  # The call has had its effect, so the model should know.
        ) as self._client:
            self._modern = self._client.protocol_version in MODERN_PROTOCOL_VERSIONS
            remote.keeps_state = way == "sse" or not server.url or exchange.get().has_session
            changes = remote.changes
            await self._list()
            remote.listed = changes
            deadline.reschedule(None)
            self.failure.set_result(None)
            async with asyncio.TaskGroup() as group:
                listener = group.create_task(self._listen())
                await self._ended.wait()
                listener.cancel()

    async def _list(self) -> None:
        tools: dict[str, types.Tool] = {}
        cursor, cursors = None, set()
        while True:
            try:
                page = await self._client.list_tools(cursor=cursor)
            except MCPError as error:
                if error.code != types.METHOD_NOT_FOUND or self._client.server_capabilities.tools:
                    raise
                break  # It has only prompts or resources.
            tools |= {tool.name: tool for tool in page.tools}
            if len(tools) > MAX_TOOLS or page.next_cursor in cursors:
                raise ToolError(f"its list of tools goes in a circle or past {MAX_TOOLS:,}")
            cursor = page.next_cursor
            if cursor is None or not (cursor or self._modern):  # Older servers end with "" too.
                break
            cursors.add(cursor)
        offered = self._client.server_capabilities
        features = [it for it in self._config.features if getattr(offered, it) is not None]
        extras = {it.name: it for feature in features for it in EXTRAS[feature]}
        own, tools = extras.keys() - tools.keys(), extras | tools
        # Sorted, since an order that differs between starts would miss the prompt cache.
        in_order = tuple(tools[name] for name in sorted(tools))
        self._remote.listing = Listing(in_order, self._client.instructions or "", own, known=True)

    async def _listen(self) -> None:
        """From 2026-07-28, changes are announced only to those who ask."""
        tools = self._client.server_capabilities.tools
        pause = 1
        while self._modern and tools and tools.list_changed:
            with suppress(Exception):
                async with self._client.listen(tools_list_changed=True) as changes:
                    self._remote.changes += 1  # One may have come while nobody listened.
                    async for _ in changes:
                        self._remote.changes += 1
            await asyncio.sleep(pause)
            pause = min(2 * pause, 60)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._remote.changes += 1

    async def _on_question(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult:
        """Only a call's own HTTP stream says whose question it is. In doubt, nobody is asked."""
        own = (sent := exchange.get(None)) and self._remote.flights.get(sent.call)
        flights = [it for it in ([own] if own else self._remote.flights.values()) if it.may_ask]
        if len(flights) == 1:
            return await flights[0].ask(_question(params))
        logger.warning("%r asked a question that fits %d calls.", self._server, len(flights))
        return types.ElicitResult(action="cancel")

    def _end(self, why: str) -> None:
        self.usable = False
        self._why_ended = self._why_ended or why
        self._ended.set()

    def _verdict(self, error: Exception, status: int) -> ToolError:
        """Whether a call that failed may have run. In doubt, it may."""
        server, why = self._server, self._explain(error, status)
        if self._why_ended:  # A server's stderr is for its operator, and not for the model.
            logger.warning("%r stopped: %s", server, why)
            why = why.partition("\n")[0]
        if isinstance(error, SessionNotFoundError):
            self._end("its session expired")
            return ToolError(
                f"The session with {server!r} expired, so this did not run. Try again."
            )
        # Many servers answer 400, and not 404, to a session that they do not know.
        if isinstance(error, ConnectionClosedError) or (status == 400 and not self._modern):
            self.usable = False  # Other calls on it may yet be answered.
        unsent = not status and isinstance(error.__cause__, _UNSENT)
        if unsent or isinstance(error, OAuthError) or (400 <= status < 500 and status != 408):
            return ToolError(f"{server!r} did not run this call: {why}")
        if isinstance(error, MCPError) and error.code not in _NO_ANSWER and status < 300:
            refused = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
            kind = ToolError if refused else RemoteError
            return kind(f"{server!r} answered with an error: {why}")
        return OutcomeUnknown(f"{server!r} gave no answer: {why}")

    def _explain(self, error: BaseException, status: int) -> str:
        error = _first(error)
        if isinstance(error, ConnectionClosedError) and self._why_ended:
            return self._why_ended
        if isinstance(error, _InputRequired):
            return "it asked for something other than the user's answer"
        if isinstance(error, TimeoutError):
            return f"it did not answer in {self._config.connect_timeout:g} s, its `connect_timeout`"
        if isinstance(error, ValidationError):
            place = ".".join(map(str, error.errors()[0]["loc"]))
            return f"its answer is malformed, at {place}"
        if isinstance(error, OSError):
            return f"{error}. Check its `command` and `cwd`"
        if isinstance(error.__cause__, httpx2.RequestError):
            error = error.__cause__
        why = self._server.scrub(str(error)).rstrip(".") or type(error).__name__
        if status >= 300:
            return ". ".join(filter(None, [f"HTTP {status}", why, _ADVICE.get(status)]))
        return why


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _stop_at_questions(message: Any, send: Any) -> Any:
    result = await send(message)
    if result and result.get("resultType") == "input_required":
        raise _InputRequired(result)
    return result


def _wait_in(error: Exception) -> Wait | None:
    """What the server wants first, if that is what the error says, and it can be read."""
    with suppress(ValidationError):
        if isinstance(error, _InputRequired):
            result = types.InputRequiredResult.model_validate(error.args[0])
            asked = (result.input_requests or {}).items()
            if all(type(it) is types.ElicitRequest for _, it in asked):
                questions = {key: _question(it.params) for key, it in asked}
                return Wait("returned", questions, result.request_state)
        elif isinstance(error, MCPError) and error.code == types.URL_ELICITATION_REQUIRED:
            links = types.ElicitationRequiredErrorData.model_validate(error.data).elicitations
            questions = {str(at): _question(it) for at, it in enumerate(links)}
            return Wait("refused", questions) if questions else None
    return None


def _question(params: Any) -> dict[str, Any]:
    more = {"url": params.url} if params.mode == "url" else {"schema": params.requested_schema}
    return {"message": params.message, **more}
