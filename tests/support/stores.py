"""Small events and other processes, for tests of stores."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from treadle.sessions.stores import open_store
from treadle.types.events import PluginEvent


def notes(*values):
    return [PluginEvent("note", value) for value in values]


def values(events):
    return [event.data for event in events]


def separate(where):
    """A store object that shares nothing but the data with any other."""
    store = open_store(where)
    return type(store)(where) if where.startswith("postgres") else store


_PROGRAM = """
import asyncio, os, sys, time
from treadle.sessions.stores import open_store
from tests.support.stores import notes, values

where = sys.argv[1]
store = open_store(where)

async def main():
{body}

asyncio.run(main())
"""


@contextmanager
def process(where, body):
    """Run `body` as a coroutine in another process, which has `store` and never closes it."""
    program = _PROGRAM.format(body=textwrap.indent(textwrap.dedent(body), "    "))
    command = [sys.executable, "-u", "-W", "error::ResourceWarning", "-c", program, str(where)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def heard(child):
    line = child.stdout.readline()
    assert line, child.stderr.read()
    return line.strip()


def tell(child):
    print(file=child.stdin, flush=True)


def output(child):
    """What it prints from here on. It must end well, with nothing to complain of."""
    out, err = child.communicate(timeout=60)
    assert (child.returncode, err) == (0, ""), err
    return out.strip()


def kinds(*names):
    """Run a test on each of these stores."""
    import pytest  # Late, since other processes import this module.

    marks = {"postgres": pytest.mark.needs("initdb")}
    return pytest.mark.parametrize("kind", [pytest.param(n, marks=marks.get(n, ())) for n in names])
