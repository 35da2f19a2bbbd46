"""Calling a plugin's tools through the pipeline, and finding the processes that they start."""

import secrets
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import until
from treadle import Agent
from treadle.models.adapter import ScriptedModel


class Workbench:
    """`await bench.bash(command=...)` gives the finished call of the tool of that name."""

    def __init__(self, *plugins, session="one", principal=None, agent=None, **options):
        self.agent = agent or Agent(ScriptedModel(), plugins=plugins, store="memory", **options)
        self._where = {"session": session, "principal": principal}

    def __getattr__(self, tool):
        async def call(**arguments):
            return (await self.agent.call(tool, arguments, **self._where)).calls[0]

        return call

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.agent.aclose()


class Sleepers:
    """A script that leaves three processes behind, each hard to end in its own way."""

    def __init__(self):
        self.mark = f"90.{secrets.randbelow(10**12):012}"
        sleep = f"sleep {self.mark}"
        self.script = f"{sleep} & (setsid {sleep} &); (trap '' TERM HUP; exec {sleep}) &"

    def processes(self):
        """The command lines that hold the mark: the sleepers, and whatever runs them."""
        return [line for line in command_lines() if self.mark in line]

    async def started(self):
        await until(lambda: self.processes().count(f"sleep {self.mark} ") == 3)


def command_lines():
    lines = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            lines.append((path / "cmdline").read_text(errors="replace").replace("\0", " "))
    return lines


def as_user(folder, script):
    """Run a script outside any sandbox, as the folder's user would."""
    git = 'git() { command git -c user.name=a -c user.email=a@example.invalid "$@"; }\n'
    done = subprocess.run(["bash", "-ec", git + script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
