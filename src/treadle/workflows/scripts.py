"""Code mode. A script is a workflow that a model wrote, and is replayed over its logged calls."""

import asyncio
import math
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from importlib import import_module
from itertools import islice, takewhile
from typing import Any, cast

import msgspec

from treadle.agent.built_in_tools import Transfer
from treadle.concurrency.tasks import uninterrupted
from treadle.errors import ConfigError, ToolError
from treadle.runtime import Host, Turn
from treadle.runtime.calls.pipeline import Pipeline
from treadle.sessions.effects import child_session, guards_to_inherit
from treadle.sessions.state import CallState
from treadle.tools import NOT_DONE, Context, Tool, ToolReturn
from treadle.tools.calling import call_maybe_async
from treadle.tools.lossless import dumped
from treadle.tools.plain import jsonable
from treadle.tools.results import Structured, clip
from treadle.types import CallFinished, ToolSpec, UnknownInherited
from treadle.workflows.replay import Replay, step_of
from treadle.workflows.steps import CallStep
from treadle.workflows.stubs import HEADER, parameters, python_names, stubs

_SIDE_BY_SIDE = 16
_OPEN = ("unknown", "interrupted")


class CodeMode(Tool):
    """Gives the model `run_code`, for scripts that call the agent's tools. Extra `code`.

    Args:
        max_seconds: A script's computing. Waiting for tools and people does not count.
        max_memory: Its memory, in bytes.
        max_calls: Its calls.
        max_output: The size of what it prints, of its value, and of each call's arguments.
    """

    name = "run_code"
    description = (
        "Run a Python script that calls your tools as the async functions below. Use it to loop, "
        "join or filter: you get back only what it prints and its last expression. Await at the "
        "top level; asyncio.gather runs reads side by side. A failed call raises ToolError. "
        "Types are checked first. No variable outlasts a script. It has no files, network, sleep, "
        "yield or del, and few modules: json, re, math, datetime, decimal, collections, itertools."
    )
    granted = composite = True  # Each call that it makes needs its own scope.
    timeout = math.inf

    def __init__(
        self,
        *,
        max_seconds: float = 30,
        max_memory: int = 256_000_000,
        max_calls: int = 1000,
        max_output: int = 1_000_000,
    ) -> None:
        self.max_seconds, self.max_memory = max_seconds, max_memory
        self.max_calls, self.max_output = max_calls, max_output
        for name, limit in vars(self).items():
            kind = int | float if name == "max_seconds" else int
            if not (isinstance(limit, kind) and 0 < limit < math.inf):
                raise ConfigError(f"CodeMode: {name} must be a positive number, not {limit!r}.")
        self.interpreter = import_module("treadle.workflows.interpreter").Interpreter

    def setup(self, host: Host) -> None:
        host.tool(self)

    def spec_among(self, offered: Sequence[Tool]) -> ToolSpec:
        described = f"{self.description}\n\n{stubs(self.functions(offered))}"
        return ToolSpec(self.name, described, self.spec.parameters)

    def functions(self, tools: Sequence[Tool]) -> dict[str, Tool]:
        """What ends a turn or hands it over is left to the model's own calls."""
        usable = [it for it in tools if not (it.ends_turn or isinstance(it, CodeMode | Transfer))]
        others = {tool.name: tool for tool in usable}
        return {plain: others[name] for plain, name in python_names(others).items()}

    async def run(self, code: str, context: Context) -> ToolReturn:
        script = _Script(self, context)
        try:
            value = await script.run(code)
        except ToolError as error:
            said = [f"The script failed.\n{clip(str(error), 3000)}", await script.guard_effects()]
            if printed := script.interpreter.printed.output:
                said.append(f"It printed:\n{printed}")
            raise ToolError("\n".join(filter(None, said))) from None
        text = value if isinstance(value, str) else "" if value is None else _json(value)
        sources = [it for call in script.made() if call.finished for it in call.finished.sources]
        return ToolReturn(script.interpreter.printed.output + clip(text, self.max_output), sources)

    async def find_outcome(self, arguments: dict[str, Any], context: Context) -> Any:
        effects = await _Script(self, context).guard_effects()
        return ToolError(effects) if effects else NOT_DONE


class _Script:
    """Calls are answered in the order of asking, so timing cannot change the path of a replay."""

    def __init__(self, mode: CodeMode, context: Context) -> None:
        self._mode, self._id, self._turn = mode, context.call_id, Turn.of(context)
        self._replay = Replay(cast(Pipeline, self._turn.pipeline), self._id, self._id)
        self._replay.check_limits = self._check_path
        self.interpreter = mode.interpreter(mode.max_output)
        self._logged = {step_of(call) for call in self._effects()}

    async def run(self, code: str) -> Any:
        mode, turn, words = self._mode, self._turn, set(re.findall(r"\w+", code))
        offered = mode.functions(turn.prefix.offered_tools(turn.state))
        named = mode.functions(turn.tools()) | offered
        self._functions = {name: tool for name, tool in named.items() if name in words}
        began = self._replay.noted(f"{self._id}/began", time.time)
        opening = call_maybe_async(
            self.interpreter.open,
            self._functions,
            words,
            mode.max_seconds + 10,  # Also ends a type check that takes too long.
            type_check_stubs=HEADER + stubs(offered | self._functions),
            limits={
                "max_feed_duration_secs": mode.max_seconds,
                "max_memory": mode.max_memory,
                "max_suspensions": 1000 + 4 * mode.max_calls,
            },
            os_policy={
                "datetime": datetime.fromtimestamp(began, UTC),
                "random_start": {"seed": self._id},
                "sleep": "call_host",
            },
        )
        try:
            await uninterrupted(opening)
            return await self._replay.run(lambda: self._drive(code))
        finally:
            await uninterrupted(call_maybe_async(self.interpreter.close))

    def made(self) -> list[CallState]:
        calls = self._turn.progress.keyed.values()
        return [call for call in calls if call.asked and call.asked.parent == self._id]

    async def guard_effects(self) -> str:
        """Keep what a script did before it stopped from being repeated unasked, and tell of it."""
        turn, guards, lines = self._turn, [], ""
        await self._replay.calls.close("its script has failed", self._id)
        for call in self._effects():
            end = call.finished
            assert call.started and end
            if end.outcome == "ok":
                below = await turn.store.read(child_session(call.id))
                guards += await guards_to_inherit(turn.store, below)
                guards.append(UnknownInherited(call.started, guard="finished"))
            if end.outcome in ("ok", *_OPEN):
                asked, got = clip(_json(call.call.arguments), 200), clip(end.text, 200)
                lines += f"\n- {end.name}({asked}): {got}"
        if news := [it for it in guards if it.started.call_id not in turn.state.inherited]:
            await turn.record(*news)
        return lines and f"The script had already made these calls, so do not repeat them:{lines}"

    def _effects(self) -> list[CallState]:
        return [call for call in self.made() if call.started and not call.started.read_only]

    def _check_path(self) -> None:
        if not self._logged <= self._replay.matched.keys():
            raise ToolError("It took another path when it was resumed, so it was stopped.")

    async def _drive(self, code: str) -> Any:
        interpreter, most = self.interpreter, self._mode.max_calls
        await call_maybe_async(interpreter.advance, code)
        while asked := interpreter.asked:
            if len(self._replay.matched) + len(asked) > most:
                raise ToolError(f"A script may make at most {most} calls.")
            reads = takewhile(lambda id: self._functions[asked[id][0]].read_only, asked)
            group = list(islice(reads, _SIDE_BY_SIDE)) or [next(iter(asked))]
            calls = [self._call(*asked[id]) for id in group]
            answers = await asyncio.gather(*calls) if len(calls) > 1 else [await calls[0]]
            await call_maybe_async(interpreter.advance, dict(zip(group, answers, strict=True)))
        return interpreter.value

    async def _call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = parameters(tool := self._functions[name])
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs):
            raise ToolError(f"{name} was given too many arguments, or one twice.")
        if len(_json(given)) > (most := self._mode.max_output):
            raise ToolError(f"The arguments of {name} are longer than {most} characters.")
        step = CallStep(self._replay, tool, {names.get(key, key): it for key, it in given.items()})
        step.encode = partial(_exact, tool)
        end = await self._replay.take(step)
        if end.outcome in _OPEN and not tool.read_only:
            # A script that caught this could hide it, or do the same in another way.
            raise ToolError(f"{name}: {end.text}")
        if end.is_error:
            return {"exception": RuntimeError(f"{name}: {end.text}")}
        return {"return_value": _value(end, tool)}


def _exact(tool: Tool, value: Any) -> tuple[str, str] | None:
    """What a result's text would not give back. All else is read from that, with secrets masked."""
    value = value.value if isinstance(value, ToolReturn) else value
    if isinstance(value, Structured):
        return dumped(value.data)
    is_own = tool.parameters is None  # A route's or a server's string may be JSON.
    is_text = is_own and isinstance(value, str | Decimal | Enum)
    return dumped(jsonable(value)) if is_text or value is None else None


def _value(end: CallFinished, tool: Tool) -> Any:
    if end.value:
        return msgspec.json.decode(end.value[1])
    text, schema = end.full_text or end.text, tool.output_schema or {}
    is_own = tool.parameters is None
    try:
        value = text if is_own and schema.get("type") == "string" else msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text
    return value if is_own or schema or isinstance(value, dict | list | str) else text


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
