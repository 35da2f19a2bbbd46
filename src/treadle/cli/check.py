"""`treadle check`."""

import os

from treadle.cli.app import COMPLETED, FAILED
from treadle.cli.options import AgentName, AgentOptions, StoreName
from treadle.cli.stderr import note, prints_to_stderr
from treadle.cli.text import counted, print_table
from treadle.errors import ConfigError, StoreError
from treadle.workflows import Workflow


async def check(workflow: AgentName, /, *, store: StoreName = None) -> int:
    """Replay a workflow's waiting runs on its present code, and list those that would stop.

    No step runs. The exit code is 1 if any run would stop.
    """
    async with AgentOptions(store=store).load(workflow) as loaded:
        if not isinstance(loaded, Workflow):
            raise ConfigError(f"{workflow} is an agent. Only a Workflow has code to replay.")
        files = loaded.session("any").store.files
        if loaded.store == "memory" or (files and not os.path.exists(files[0])):  # It would pass.
            raise StoreError(f"There are no saved runs in {loaded.store}. Give --store.")
        with prints_to_stderr():
            problems = await loaded.check()
    if problems:
        print_table(("session", "why"), [(it.session, it.message) for it in problems])
    stopping = len({problem.session for problem in problems})
    note(f"{counted(stopping, 'waiting run')} of {loaded.name!r} would stop.")
    return FAILED if problems else COMPLETED
