"""The same three workflows on each engine. `python engines.py ENGINE TRIAL FOLDER` runs one trial.

Each engine keeps its state in SQLite, and has a step's record written before it goes on.
"""

import asyncio
import json
import os
import signal
import sqlite3
import sys
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

ENGINE, TRIAL, FOLDER = sys.argv[1:]
DATABASE = Path(FOLDER, "state.db")
PAYEES = ["bob", "alice"] if TRIAL == "new-code" else ["alice"]
STEPS = 300


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def add_one(number: int) -> int:
    return number + 1


async def pay(to: str) -> None:
    await asyncio.sleep(0.1)  # As a request would. It lets each engine finish its writes.
    with open(Path(FOLDER, "payments"), "a") as file:
        print(to, file=file)
    if TRIAL == "killed":
        die()


@asynccontextmanager
async def treadle():
    from treadle import Workflow

    async def count(flow, steps: int) -> int:
        number = 0
        for _ in range(steps):
            number = await flow.call(add_one, number)
        return number

    async def payout(flow) -> None:
        for payee in PAYEES:
            await flow.call(pay, payee)
        await flow.receive("go")

    async def run(id, steps):
        return (await counting.run(steps, session=id)).output

    async def start():
        await paying.run(session="payout")

    async def go_on():
        result = await paying.session("payout").signal("go")
        print(*(f"Waits ({it.kind}): {it.reason}" for it in result.waiting_for))
        for request in result.pending:
            print("A person approves.")
            await paying.session("payout").approve(request.id)

    async with (
        Workflow(count, store=DATABASE) as counting,
        Workflow(payout, store=DATABASE) as paying,
    ):
        yield run, start, go_on


@asynccontextmanager
async def langgraph():
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.func import entrypoint, task
    from langgraph.types import Command, interrupt

    add_task, pay_task = task(add_one), task(pay)
    async with AsyncSqliteSaver.from_conn_string(str(DATABASE)) as saver:

        @entrypoint(saver)
        async def count(steps):
            number = 0
            for _ in range(steps):
                number = await add_task(number)
            return number

        @entrypoint(saver)
        async def payout(_):
            for payee in PAYEES:
                await pay_task(payee)
            interrupt("go")

        def invoke(graph, id, given):
            return graph.ainvoke(given, {"configurable": {"thread_id": id}}, durability="sync")

        yield (
            lambda id, steps: invoke(count, id, steps),
            lambda: invoke(payout, "payout", "start"),
            lambda: invoke(payout, "payout", Command(resume=1) if TRIAL == "new-code" else None),
        )


@asynccontextmanager
async def dbos():
    """In WAL mode, which is faster. Its version is pinned, or new code would strand the run."""
    from dbos import DBOS, SetWorkflowID

    with closing(sqlite3.connect(DATABASE)) as connection:
        connection.execute("pragma journal_mode = wal")
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": f"sqlite:///{DATABASE}",
            "application_version": "1",
            "enable_otlp": False,
            "run_admin_server": False,
            "log_level": "ERROR",
        }
    )
    add_step, pay_step = DBOS.step()(add_one), DBOS.step()(pay)

    @DBOS.workflow()
    async def count(steps):
        number = 0
        for _ in range(steps):
            number = await add_step(number)
        return number

    @DBOS.workflow()
    async def payout():
        for payee in PAYEES:
            await pay_step(payee)
        await DBOS.recv_async("go", 60)

    async def run(id, steps):
        with SetWorkflowID(id):
            return await count(steps)

    async def start():
        with SetWorkflowID("payout"):
            await DBOS.start_workflow_async(payout)
        while not await DBOS.list_workflow_steps_async("payout"):
            await asyncio.sleep(0.05)

    async def go_on():
        await DBOS.send_async("payout", None, "go")
        try:
            await (await DBOS.retrieve_workflow_async("payout")).get_result()
        except Exception as error:
            print(f"Fails with {type(error).__name__}.")

    DBOS.launch()
    yield run, start, go_on


async def main():
    engine = {"treadle": treadle, "langgraph": langgraph, "dbos": dbos}[ENGINE]
    async with engine() as (run, start, go_on):
        if TRIAL == "cost":
            await run("warm", 20)
            cpu, wall = time.process_time(), time.perf_counter()
            assert await run("timed", STEPS) == STEPS
            took = time.process_time() - cpu, time.perf_counter() - wall
            print(json.dumps([seconds / STEPS * 1000 for seconds in took]))
        else:
            await (start() if TRIAL in ("killed", "old-code") else go_on())
        sys.stdout.flush()
        os._exit(0)  # A waiting run of DBOS holds a thread.


asyncio.run(main())
