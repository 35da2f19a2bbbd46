"""Questions of the Berkeley Function Calling Leaderboard (Apache-2.0), and their marking."""

import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

from platformdirs import user_cache_path

from treadle import Agent, Blocked, ModelError, ProxyTool
from treadle.types.settings import ToolSpec

PACKAGE = "bfcl-eval==2026.3.23"
CATEGORIES = {
    "simple": "BFCL_v4_simple_python.json",
    "multiple": "BFCL_v4_multiple.json",
    "parallel": "BFCL_v4_parallel.json",
    "irrelevance": "BFCL_v4_irrelevance.json",
}
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
ANY_TEXT = object()
"""As an accepted value, it stands for any text that is not blank."""


@dataclass(frozen=True)
class Item:
    id: str
    messages: list[dict]
    tools: list[ToolSpec]
    expected: list[dict]
    """For each call, `{tool: {parameter: [accepted values]}}`. With `""`, it may be left out."""

    def passes(self, calls):
        """Whether these are the expected calls, in any order, and no others."""
        return len(calls) == len(self.expected) and any(
            all(map(self._is_expected, order, self.expected)) for order in permutations(calls)
        )

    def _is_expected(self, call, expected):
        if call.name not in expected or not _fits(call.arguments, expected[call.name]):
            return False
        schema = next(tool.parameters for tool in self.tools if tool.name == call.name)
        return all(name in call.arguments for name in schema.get("required", ()))


class Question:
    """One run of an item. It is marked on the first reply, and no tool runs."""

    def __init__(self, item, folder):
        self._item, self._refusal = item, None

    def agent(self, model, strategy):
        return Agent(
            model,
            instructions=self._text("system"),
            tools=[ProxyTool(it.name, it.description, it.parameters) for it in self._item.tools],
            plugins=[lambda host: host.around_request(self._send)],
            strategy=strategy,
            max_steps=1,
            max_continuations=0,
        )

    def say(self, run):
        return None if run.results else self._text("user")

    def marks(self, run):
        if self._refusal is not None:
            return {"passed": [False], "error": self._refusal}
        calls = run.result.reply.tool_calls
        made = [[call.name, call.arguments] for call in calls]
        return {"passed": [self._item.passes(calls)], "calls": made}

    def _text(self, role):
        return "\n\n".join(it["content"] for it in self._item.messages if it["role"] == role)

    async def _send(self, turn, request, send):
        try:
            return await send(request)
        except ModelError as error:
            if error.status != 400:
                raise
            # The server refuses this very request, so asking again would never get past it.
            self._refusal = error.message
            raise Blocked(error.message) from error


def fetch():
    """The folder of questions, unpacked once from BFCL's own package. None of its code runs."""
    folder = user_cache_path("treadle") / PACKAGE.replace("==", "-")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        pip = ["uv", "pip"] if shutil.which("uv") else [sys.executable, "-m", "pip"]
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--target", scratch]
            subprocess.run([*pip, "install", *options, PACKAGE], check=True)
            Path(scratch, "bfcl_eval", "data").rename(folder)
    return folder


def sample(folder, category, seed, count):
    """`count` items in the seed's order, so that a larger sample extends a smaller one."""
    file = CATEGORIES[category]
    rows = _read(folder / file)
    answers = {}
    if category != "irrelevance":
        answers = {r["id"]: r["ground_truth"] for r in _read(folder / "possible_answer" / file)}
    random.Random(seed).shuffle(rows)
    return [
        Item(
            row["id"],
            row["question"][0],
            [
                ToolSpec(tool["name"], tool["description"], _json_schema(tool["parameters"]))
                for tool in row["function"]
            ],
            answers[row["id"]] if answers else [],
        )
        for row in rows[:count]
    ]


def _read(file):
    return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]


def _json_schema(schema):
    """BFCL gives types their Python names."""
    schema = dict(schema)
    if (kind := schema.pop("type", "any")) != "any":
        schema["type"] = JSON_TYPES.get(kind, kind)
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {k: _json_schema(v) for k, v in schema["properties"].items()}
    return schema


def _fits(value, accepted):
    if accepted is ANY_TEXT:
        return isinstance(value, str) and bool(value.strip())
    match accepted:
        case dict():
            return (
                isinstance(value, dict)
                and value.keys() <= accepted.keys()
                and all(
                    any(_fits(value[key], option) for option in options)
                    if key in value
                    else "" in options
                    for key, options in accepted.items()
                )
            )
        case list():
            same_size = isinstance(value, list) and len(value) == len(accepted)
            return same_size and all(map(_fits, value, accepted))
        case str():
            return isinstance(value, str) and _plain(value) == _plain(accepted)
    return value == accepted and isinstance(value, bool) == isinstance(accepted, bool)


def _plain(text):
    """BFCL compares strings without regard to case, spaces or light punctuation."""
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')
