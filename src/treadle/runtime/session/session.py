"""A handle on one conversation. It holds no state of its own, so any process may have one."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Generic, Unpack

from msgspec.structs import replace

from treadle import errors
from treadle.errors import ConfigError, Forbidden, StoreError, TreadleError, logger
from treadle.prompts.messages import UserInput
from treadle.prompts.render import render
from treadle.runtime.calls import approvals
from treadle.runtime.config import Deps, Options, Output, RunArguments, checked, logged_options
from treadle.runtime.session.resolving import resolve
from treadle.runtime.session.results import result_or_error, result_so_far, whole_result
from treadle.runtime.session.runners import Runner, name_of
from treadle.runtime.session.stream import RunStream
from treadle.runtime.turn.turn import Caller, Turn, prepare, running_turn
from treadle.sessions import SessionState, fork_session
from treadle.sessions.effects import with_open_children
from treadle.sessions.follow import follow
from treadle.tools.lossless import lossless
from treadle.tools.plain import jsonable
from treadle.tools.results import to_content
from treadle.types import CallId, Content, LiveEvent, Message, Result, ToolCall
from treadle.types import events as log
from treadle.types.data import encodable, new_id
from treadle.types.live import Listener
from treadle.types.settings import RunOptions

_NO_OPTIONS = RunOptions()
_THE_RUN = "run"


class Session(Generic[Output, Deps]):
    """A conversation in a store. Get one with `agent.session(id)`."""

    def __init__(self, runner: Runner) -> None:
        self.id = runner.id
        self.store = runner.store
        self.principal = runner.caller.principal
        self._runner = runner
        self._caller = runner.caller
        self._own_model = _logged_model(runner.caller.model)

    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    async def run(self, prompt: UserInput, **options: Unpack[RunArguments[Deps]]) -> Result[Output]:
        """Answer a message, after the turns that are ahead of it."""
        return await self._run(self._input(options, self._message(prompt)), options)

    def stream(
        self, prompt: UserInput | None = None, **options: Unpack[RunArguments[Deps]]
    ) -> RunStream[Output]:
        """`run` with its events or, with no prompt, `resume` with its events."""
        runner = self._runner
        queued = None if prompt is None else self._input(options, self._message(prompt))
        run = partial(self._run, queued, options) if queued else partial(self._resume, options)
        cancelled = partial(result_so_far, runner, queued.id if queued else None, "cancelled")
        return RunStream(run, cancelled, runner.runtime.output)

    async def call(
        self,
        tool: str,
        arguments: dict[str, Any] | None = None,
        **options: Unpack[RunArguments[Deps]],
    ) -> Result[Any]:
        """Run one tool through the pipeline, with no model. Its outcome is in `result.calls`."""
        call = ToolCall("", encodable(tool), jsonable(arguments or {}))
        return await self._run(self._input(options, None, call), options)

    async def send(
        self,
        prompt: UserInput,
        *,
        at: datetime | timedelta | None = None,
        **options: Unpack[Options],
    ) -> str:
        """Queue a message for the next turn, which runs in the background. Returns its id.

        With `at`, a time or a delay, it is queued by the first `wake` after that.
        """
        queued = self._input(options, self._message(prompt))
        if at is None:
            return await self._send(queued)
        if not isinstance(at, datetime | timedelta):
            raise ConfigError(f"`at` is a datetime or a timedelta, not {at!r:.80}.")
        when = time.time() + at.total_seconds() if isinstance(at, timedelta) else at.timestamp()
        return await self._send(replace(queued, scheduled=True), when)

    async def steer(self, prompt: UserInput, **options: Unpack[Options]) -> str:
        """Like `send`, but a running turn takes the message at its next step."""
        return await self._send(self._input(options, self._message(prompt), steer=True))

    async def cancel(self, id: str | None = None) -> None:
        """Stop the turn that is running, waiting or about to start. Later messages still run.

        With the `id` that `send` gave, cancel that message, whether it is scheduled or under way.
        """

        def if_open(state: SessionState) -> list[log.Event]:
            cancel = log.CancelAsked(id, name_of(self._caller))
            if not (self._runner.cancel_arriving(cancel) or id is None or state.knows(id)):
                raise ConfigError(f"Session {self.id!r} has no message with the id {id!r:.100}.")
            is_current = (state.turn or not state.idle) and id in (None, state.next_input.id)
            is_open = is_current or id in state.queue or id in state.scheduled
            return [cancel] if is_open else []

        await self._runner.append_if(if_open)
        await self._runner.wake(self._caller)

    async def approve(
        self, id: str, *, by: str | None = None, arguments: dict[str, Any] | None = None
    ) -> Result[Output]:
        """Approve a request, with any `arguments` changed. Carry its turn on, for its result."""
        return await self._go_on_after(id, approved=True, by=by, arguments=arguments)

    async def reject(self, id: str, reason: str = "", *, by: str | None = None) -> Result[Output]:
        """Reject a request, and carry its turn on. The model is told the `reason`."""
        return await self._go_on_after(id, approved=False, by=by, reason=reason)

    async def answer(self, id: str, result: Any) -> Result[Output]:
        """Hand in the result of a tool that the client runs, and carry the turn on."""
        return await self._go_on_after(id, approved=True, answer="" if result is None else result)

    async def keep(self, id: str, *, by: str | None = None) -> Result[Output]:
        """Decide that a workflow's changed step gets the logged result, and is not run."""
        reason = "the result of the step that it replaces is kept"
        return await self._go_on_after(id, approved=False, by=by, reason=reason, keep=True)

    async def signal(
        self, name: str, payload: Any = None, *, id: str | None = None
    ) -> Result[Output]:
        """Tell a workflow that something has happened, carry its run on, and return its result.

        A signal that comes before its `receive` is kept. One whose `id` is known counts once.
        """
        runner, name = self._runner, encodable(checked("name", name, str))
        key = f"signal:{encodable(checked('id', id, str)) if id else new_id()}"
        signal = log.Signalled(name, lossless(payload), id=key)

        def if_new(state: SessionState) -> list[log.Event]:
            if known := state.signals.get(key):
                if (known.name, known.payload) != (name, signal.payload):
                    raise ConfigError(f"The id {id!r} names another signal. Give a new one.")
                return []
            for request in state.turn.waits if state.turn else ():
                if request.kind == "signal" and request.arguments["name"] == name:
                    approvals.check_reply(request, signal.payload)
            return runner.opening(state, signal)

        was_open = await self._input_to_carry_on()
        await runner.append_if(if_new)
        input_id = was_open or ((turn := runner.state().turn) and turn.input.id)
        error = await runner.go_on(input_id) if input_id else None
        return await result_or_error(runner, None, error)

    async def decide(
        self,
        id: str,
        approved: bool,
        *,
        by: str | None = None,
        reason: str = "",
        answer: Any = None,
        arguments: dict[str, Any] | None = None,
        keep: bool = False,
        go_on: bool = False,
    ) -> None:
        """Record a decision or, for a tool that the client runs, its `answer`.

        The turn goes on at the next `resume` or, if `go_on`, in the background.
        """
        if not isinstance(approved, bool):
            raise ConfigError(f"A decision is True or False, not {approved!r}.")
        edits = checked("arguments", lossless(arguments), dict[str, Any] | None) or None
        if edits and not self._caller.parent:
            await self._check_edits(id, edits)
        content = None if answer is None else to_content(answer)
        id, reason = checked("id", id, str), encodable(checked("reason", reason or "", str))
        decided = log.ApprovalDecided(
            id, approved, name_of(self._caller, by), reason, content, keep, edits
        )
        runner, as_input = self._runner, content and await self._checked_answer(id, content)

        def if_open(state: SessionState) -> list[log.Event]:
            events = approvals.decision(decided, state, bool(self._caller.parent))
            asked = state.input_behind(id)
            # A decision that is only recorded is carried out by the agent, with its own `deps`.
            if go_on or asked.deps == "run":
                runner.open().check_lacks(asked, self._caller)
            asker = asked.principal if asked.options.needs_another_approver else None
            if (approved or keep) and not content and asker and (self.principal or by == asker.id):
                raise Forbidden("This caller cannot approve their own call.")
            if go_on:
                runner.lend(asked.id)  # Now, since a running writer may take it at once.
            return [as_input] if as_input else events

        await runner.append_if(if_open)
        if go_on:
            await runner.wake(self._caller)

    async def resolve(self, call_id: str, result: Any, *, by: str | None = None) -> None:
        """Say what came of a call whose outcome is open: its result, or `NOT_DONE`.

        The model hears at its next step.
        """
        runner, by = self._runner, name_of(self._caller, by)
        await runner.read()
        await resolve(runner.runtime, runner.current.log, CallId(call_id), result, by)

    async def seed(self, messages: Iterable[Any]) -> None:
        """Add past history, as `Message`s or OpenAI's messages and items, and run nothing.

        System messages are left out, since the agent's instructions take their place.
        """
        given = [it.model_dump() if hasattr(it, "model_dump") else it for it in messages]
        if not all(isinstance(it, Message | Mapping) for it in given):
            raise ConfigError("seed takes a list of Messages, or of dicts with a role and content.")
        seeded = log.Seeded(tuple(render(given).messages))

        def if_idle(state: SessionState) -> list[log.Event]:
            if state.turn or not state.idle:
                raise errors.SessionBusy(f"Session {self.id!r} has a turn that has not ended.")
            return self._runner.opening(state, seeded)

        await self._runner.append_if(if_idle)

    async def resume(self) -> Result[Output]:
        """Carry on a turn that crashed, failed or was decided, and then whatever is queued."""
        return await self._resume({})

    def resume_later(self) -> None:
        """`resume` in the background."""

        async def resume() -> None:
            try:
                # The log has these.
                with suppress(errors.ModelError, errors.LimitReached, errors.Blocked):
                    await self.resume()
            except Exception:
                logger.exception("Session %s could not be resumed", self.id)

        self._runner.sessions.background.spawn(resume())

    async def wait(self) -> Result[Output]:
        """Wait until nothing runs and nothing is queued, and return the last turn's result."""
        await self.state()
        self._runner.open().refuse_own_turn()
        await self._runner.watch(None)
        return await result_or_error(self._runner)

    async def result(self) -> Result[Output]:
        """The last turn's result as it stands. This runs nothing, and waits for nothing."""
        await self.state()
        return await whole_result(self._runner)

    async def state(self) -> SessionState:
        """The folded log. It is shared and live, so do not change it."""
        return await self._runner.read(write=False)

    async def pending(self) -> list[log.Pending]:
        """The requests that wait for someone."""
        return (await self.state()).pending

    async def events(self, after: int = 0, *, data: bool = True) -> list[log.Event]:
        """The logged events past `after`. Without `data`, large attachments may lack theirs."""
        store, id = self.store, self.id
        events = await store.read(id, after) if data else (await store.skim(id, after))[0]
        await self.state()  # Afterwards, in case someone else has begun the session meanwhile.
        return events

    async def follow(self, after: int = 0) -> AsyncGenerator[log.Event | LiveEvent, None]:
        """The log past `after`, then the partial reply, then events as they come, without end."""
        state = await self.state()
        begun = state.started
        async with aclosing(follow(self.store, self.id, min(after, state.seq))) as events:
            async for event in events:
                begun = begun or (await self.state()).started
                yield event

    async def fork(
        self, turns: int | None = None, *, id: str | None = None
    ) -> "Session[Output, Deps]":
        """A copy of the first `turns` turns, or of all. `fork(-1)` leaves out the last one."""
        await self._runner.read()
        copy = await fork_session(self.store, self.id, turns=turns, id=id)
        return Session(self._runner.sessions.runner(self.store, copy, self._caller))

    async def work(self, should_yield: Callable[[], bool] | None = None) -> bool:
        """For workers: do all that there is to do. `False` if it yielded between two steps."""
        await self._runner.ready(self._caller)
        writer = self._runner.writer(replace(self._caller, should_yield=should_yield))
        async with writer.holding() as state:
            await writer.drain(revive=True, heard=not should_yield)
        return state.idle

    async def give_up(self, input_id: str, error: TreadleError) -> None:
        """For workers: if this input is still the one to answer, end its turn as failed."""
        writer = self._runner.writer(self._caller)
        async with writer.holding():
            await writer.give_up(input_id, error)

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[Turn]:
        """For plugins: be the writer between turns, to record a `Compacted`, say."""
        await self._runner.ready(self._caller)
        writer = self._runner.writer(self._caller)
        async with writer.holding() as state:
            if not state.turns:
                raise StoreError(f"Session {self.id!r} has had no turn yet.")
            turn = (await writer.take_up(state.turns[-1].input)).turn
            await prepare(turn)
            yield turn

    async def note(self, decide: Callable[[SessionState], Sequence[log.PluginEvent]]) -> None:
        """For plugins: log what `decide` gives for the very state that those events will follow.

        It takes no claim, so it works while a turn runs anywhere.
        """
        await self._runner.append_if(lambda state: self._runner.opening(state, *decide(state)))

    async def checked(self, text: str) -> str:
        """For plugins: a user's text that is no message, as `check_input` leaves it."""
        queued = self._input({}, Message("user", text))
        queued, blocked = await self._runner.screen(queued, self._caller)
        if blocked:
            raise blocked
        return queued.message.text if queued.message else ""

    def _message(self, prompt: Any) -> Message:
        return self._runner.sessions.driver.message(prompt)

    def _input(
        self,
        options: Options,
        message: Message | None,
        call: ToolCall | None = None,
        steer: bool = False,
    ) -> log.InputQueued:
        logged = logged_options(options) if options else _NO_OPTIONS
        agent, id = self._runner.runtime.config.name, options.get("id")
        id = encodable(checked("id", id, str)) if id not in (None, "") else new_id()
        if not self._runner.sessions.driver.converses:
            id = _THE_RUN  # So whatever else is sent is a resend of it, or a mistake.
        deps = self._runner.deps_source(options.get("deps", self._caller.deps))
        model = _logged_model(options.get("model")) or self._own_model
        if model:
            self._runner.runtime.own_model(model, options.get("model") or self._caller.model)
        return log.InputQueued(
            message, call, steer, self.principal, logged, agent, deps, model, id=id
        )

    def _calling(self, given: RunArguments[Any], listener: Listener | None) -> Caller:
        model = given.get("model") or self._caller.model
        caller = replace(self._caller, model=model, payer=running_turn.get())
        caller.listener = listener or caller.listener
        caller.deps = given.get("deps", caller.deps)
        return caller

    async def _send(self, queued: log.InputQueued, at: float | None = None) -> str:
        runner = self._runner

        def queueing(state: SessionState) -> list[log.Event]:
            if events := runner.queueing(screened, state, at):
                runner.lend(queued.id)  # Now, since a running writer may take it at once.
            return events

        async with runner.arriving(queued, self._caller) as (screened, _):
            await runner.append_if(queueing)
        await runner.wake(self._caller)
        return queued.id

    async def _run(
        self, queued: log.InputQueued, given: RunArguments[Any], listener: Listener | None = None
    ) -> Result[Output]:
        caller, runner = self._calling(given, listener), self._runner
        async with runner.arriving(queued, caller) as (queued, blocked):
            if self.principal and caller.can_wait:
                await self.state()  # A stranger is refused here, and never waits for the claim.
        try:
            failure = await runner.run(queued, caller)
        except StoreError as error:
            error.result = result_so_far(runner, queued.id, "failed")
            raise
        return await result_or_error(runner, queued.id, blocked or failure)

    async def _input_to_carry_on(self, request_id: str = "") -> str | None:
        """Whose turn is to go on. If this handle could not run it, it is to decide nothing."""
        await self._runner.ready(self._caller)
        session = self._runner.open()
        session.refuse_own_turn()
        if not ((state := await self._runner.read()).turn or request_id in state.kept):
            return None
        session.check_can_run(queued := state.input_behind(request_id), self._caller)
        return queued.id

    async def _go_on_after(self, id: str, **decision: Any) -> Result[Output]:
        input_id = await self._input_to_carry_on(id)
        await self.decide(id, **decision)
        error = await self._runner.go_on(input_id) if input_id else None
        return await result_or_error(self._runner, input_id, error)

    async def _checked_answer(
        self, request_id: str, content: tuple[Content, ...]
    ) -> log.InputQueued | None:
        """The user's answer to a question is input too, however it is handed in."""
        turn = None if self._caller.parent else (await self._runner.read()).turn
        questions = [it.id for it in turn.pending if it.on_message == "answer"] if turn else []
        if not (turn and request_id in questions):
            return None
        answer = Message("user", content)
        queued = log.InputQueued(answer, steer=True, agent=turn.input.agent, answers=request_id)
        self._runner.current.check_lacks(replace(turn.input, deps=""), self._caller)
        model = self._runner.runtime.own_model(turn.input.own_model, self._caller.model)
        sender = replace(self._caller, principal=turn.input.principal, model=model)
        queued, _ = await self._runner.screen(queued, sender)
        return queued if queued.checked_for else None

    async def _check_edits(self, request_id: str, edits: dict[str, Any]) -> None:
        """Refuse changed arguments that are not valid, so that the request stays open."""
        state = await self._runner.read()
        if not (request := next((it for it in state.pending if it.id == request_id), None)):
            return
        tool = (await self._runner.runtime.member(request.agent)).reachable_tool(request.tool)
        calls = {it.call.id: it.call for it in state.kept.values()}
        async for each in with_open_children(self._runner.current.log):
            calls |= each.state.turn.open if each.state.turn else {}
        if tool and (call := calls.get(request.call_id)):
            try:
                tool.validate((call.call.arguments or {}) | edits)
            except errors.ToolError as error:
                raise ConfigError(f"The changed arguments are not valid. {error}") from None

    async def _resume(
        self, given: RunArguments[Any], listener: Listener | None = None
    ) -> Result[Output]:
        caller = self._calling(given, listener)
        await self._runner.ready(caller)
        await self._runner.read()
        return await result_or_error(self._runner, None, await self._runner.resume(caller))


def _logged_model(model: object) -> str:
    """An object may have its own key and address, so no name stands for it."""
    return model if isinstance(model, str) else f"#{new_id()}" if model else ""
