"""tau-bench's airline (Sierra, MIT): its tools, database and recordings, read from a checkout."""

import json
import sys
from collections import UserDict
from functools import cache
from importlib import import_module
from types import ModuleType

import msgspec

from treadle import Agent, Model, ProxyTool

TRANSFER = "transfer_to_human_agents"
WRITES = ("book_", "cancel_", "send_", "update_")


class Table(UserDict):
    """Decodes a row when it is first read, so that each conversation can have its own database."""

    def __getitem__(self, key):
        if isinstance(row := self.data[key], msgspec.Raw):
            row = self.data[key] = msgspec.json.decode(row)
        return row


class Airline:
    def __init__(self, folder):
        file = folder / "historical_trajectories/gpt-4o-airline.json"
        self.recordings = msgspec.json.decode(file.read_bytes())
        self.rows = {
            file.stem: msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])
            for file in folder.glob("tau_bench/envs/airline/data/*.json")
        }
        # These packages' own __init__ files import litellm, which the tools do not need.
        for name in ("tau_bench", "tau_bench.envs", "tau_bench.envs.airline"):
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
        tools = import_module("tau_bench.envs.airline.tools").ALL_TOOLS
        self.tools = {tool.get_info()["function"]["name"]: tool for tool in tools}

    def database(self, calls=()):
        """A fresh one, after these pairs of a tool's name and its arguments."""
        data = {name: Table(rows) for name, rows in self.rows.items()}
        for name, arguments in calls:
            self.invoke(data, name, arguments)
        return data

    def invoke(self, data, name, arguments):
        try:  # The tools keep and change their arguments, so they get a copy.
            return self.tools[name].invoke(data=data, **json.loads(json.dumps(arguments)))
        except Exception as error:
            return f"Error: {error}"

    def agent(self, number, url, invoke, *, idempotent=False, store=None):
        """The agent of one recording. `invoke` gets a tool's name and its arguments."""

        def proxy(name, description, parameters):
            writes = name.startswith(WRITES)
            facts = {"idempotent": idempotent} if writes else {"read_only": True}
            run = lambda arguments: invoke(name, arguments)  # noqa: E731
            return ProxyTool(
                name, description, parameters, run, ends_turn=name == TRANSFER, **facts
            )

        return Agent(
            Model(f"recording-{number}", protocol="openai-chat", base_url=url),
            instructions=self.recordings[number]["traj"][0]["content"],
            tools=[proxy(**tool.get_info()["function"]) for tool in self.tools.values()],
            store=store,
            # Only a call that may be a repeat needs approval here, and a careful person says no.
            approver=lambda request: False,
        )

    def messages(self, number, role):
        return [it for it in self.recordings[number]["traj"] if it["role"] == role]

    def prompts(self, number):
        """What the user said, without a last message that got no reply."""
        return [
            it["content"] for it in self.recordings[number]["traj"][:-1] if it["role"] == "user"
        ]

    def calls(self, number):
        replies = self.messages(number, "assistant")
        made = [call["function"] for it in replies for call in it.get("tool_calls") or ()]
        return [(call["name"], json.loads(call["arguments"])) for call in made]

    def verdict(self, number, data, answers):
        """tau-bench's rule: it ended, with the wanted database and the facts told."""
        recording = self.recordings[number]
        task, last = recording["info"]["task"], recording["traj"][-1]
        ended = "###STOP###" in last["content"] or last.get("name") == TRANSFER
        wanted = self.database((it["name"], it["kwargs"]) for it in task["actions"])
        said = [text.lower().replace(",", "") for text in answers]
        told = all(any(fact.lower() in text for text in said) for fact in task["outputs"])
        return ended and told and self._changes(data) == self._changes(wanted)

    def _changes(self, data):
        def exact(row):
            return msgspec.json.encode(row, order="sorted")

        return {
            (name, key): exact(row)
            for name, table in data.items()
            for key, row in table.data.items()
            if not isinstance(row, msgspec.Raw)
            if exact(row) != exact(msgspec.json.decode(self.rows[name].get(key, b"null")))
        }


load = cache(Airline)
