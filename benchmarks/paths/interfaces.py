"""Features through `run`, `stream`, the web API and the command line, on SQLite.

The model is in the process, so that a figure is the feature's and the interface's alone.
"""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

from treadle import (
    Agent,
    Budget,
    Flow,
    Message,
    Model,
    ModelAdapter,
    Pricing,
    Principal,
    ToolCall,
    ToolResult,
    Usage,
    Workflow,
)

ALICE = Principal("alice", ["tools:*"])
PROMPT, DONE = "Go ahead.", "All done."
APP = """
from pathlib import Path
from benchmarks.paths.interfaces import {feature}

agent = {feature}(Path({folder!r}), {size})
"""


class Calling(ModelAdapter):
    """Makes its calls one a reply, and then answers. It refuses a result that is an error."""

    def __init__(self, calls, expect="", answer=DONE):
        self.calls, self.expect, self.answer = calls, expect, answer

    async def stream(self, request):
        for part in request.messages[-1].parts:
            if isinstance(part, ToolResult) and (part.is_error or self.expect not in part.text):
                raise AssertionError(f"Wrong result: {part.text:.300}")
        done = len(request.messages) // 2
        yield ToolCall(f"c{done}", *self.calls[done]) if done < len(self.calls) else self.answer
        yield Usage(100, 10)


async def note(number: int) -> str:
    """Write a note."""
    return f"Note {number} is written."


def notes(steps):
    return [("note", {"number": number}) for number in range(steps)]


def desk(folder, adapter, **options):
    model = Model(adapter, pricing=Pricing(input=1, output=1), context_window=10**7)
    return Agent(model, tools=[note], store=folder / "desk.db", max_steps=10**5, **options)


def plain(folder, size):
    return desk(folder, Calling(notes(size)))


def workflow(folder, size):
    async def write_notes(flow: Flow, prompt: str) -> str:
        for number in range(size):
            await flow.call(note, number=number)
        return DONE

    return Workflow(write_notes, store=folder / "desk.db")


def code_mode(folder, size):
    from treadle.plugins import CodeMode

    code = f"len([await note(number) for number in range({size})])"
    return desk(folder, Calling([("run_code", {"code": code})], str(size)), plugins=[CodeMode()])


def handoff(folder, size):
    calls = [("transfer_to_billing", {}), *notes(size)]
    return desk(folder, Calling(calls), handoffs=[desk(folder, Calling(calls), name="billing")])


def checks(folder, size):
    checked = {"check_input": [str.strip], "check_output": [lambda answer: answer[-len(DONE) :]]}
    return desk(folder, Calling(notes(1), answer="Noted. " * (size // 7) + DONE), **checked)


def budget(folder, size):
    return desk(folder, Calling(notes(5)), budgets=[Budget(usd=10**6)])


async def fill_budget(folder, size):
    async with desk(folder, Calling(notes(49)), budgets=[Budget(usd=10**6)]) as agent:
        for _ in range(size // 50):
            await agent.run(PROMPT, principal=ALICE)


def memory(folder, size):
    from treadle.plugins import Memory

    search = [("search_memory", {"query": "Which kettle leaked?"})]
    return desk(folder, Calling(search, "kettle"), plugins=[Memory()])


async def fill_memory(folder, size):
    from benchmarks.paths.workload import prose

    async with memory(folder, size) as agent:
        for first in range(0, size, 20):
            past = [Message("user", prose(200, seed)) for seed in range(first, first + 20)]
            await agent.session(f"past-{first}", principal=ALICE).seed(past)


def workspace(folder, size):
    from treadle.plugins import Files, Workspace

    calls = [("write_file", {"path": "plan.md", "content": "Ship it.\n"})]
    calls.append(("search_files", {"pattern": "Ship"}))
    own = Workspace(folder / "project", per="session", home=folder / "copies")
    return desk(folder, Calling(calls, "plan.md"), plugins=[Files(own)])


async def fill_workspace(folder, size):
    for number in range(size):
        file = folder / f"project/part{number // 20}/module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"value = {number}\n" * 150)


async def by_run(agent, session):
    return (await agent.run(PROMPT, session=session, principal=ALICE)).text


async def by_stream(agent, session):
    async with agent.stream(PROMPT, session=session, principal=ALICE) as run:
        return (await run.wait()).text


async def by_web(app, _):
    from benchmarks.paths.serving import request

    made = json.loads(await request(app, "/api/sessions", {"text": PROMPT}))
    path = f"/api/sessions/{made['session']}/events"
    return await request(app, path, until=b'"phase":"complete"')


async def by_command(folder, _):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "treadle", "run", "app.py", PROMPT, "--principal", ALICE.id),
        cwd=folder,
        env=os.environ | {"HOME": str(folder)},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    answer, activity = await process.communicate()
    assert process.returncode == 0, activity.decode()
    return answer.decode()


@asynccontextmanager
async def through(place, size, feature, interface):
    """One turn in a new session."""
    folder, sessions = Path(place.folder), map(str, count())
    if fill := globals().get(f"fill_{feature}"):
        await fill(folder, size)
    async with globals()[feature](folder, size) as agent:
        target = agent
        if interface == "web":
            from treadle.web import create_app

            target = create_app(agent, authenticate=lambda request: ALICE)
        elif interface == "command":
            app = APP.format(feature=feature, folder=str(folder), size=size)
            (folder / "app.py").write_text(app)
            target = folder

        async def work():
            assert DONE in await globals()[f"by_{interface}"](target, next(sessions))

        yield work
