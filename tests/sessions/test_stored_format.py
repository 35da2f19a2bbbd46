"""What a user has stored opens whole in every later release.

The files in `format_1/` are never edited. A new kind of event gets a new log beside them.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import msgspec
import psycopg
import pytest

from tests.support.postgres import postgres_url  # noqa: F401
from treadle import Agent, ScriptedModel, Workflow, import_session, open_store
from treadle.types.events import LogEvent

STORED = Path(__file__).with_name("format_1")


def spelled_out(value):
    """Plain data with every field. A log leaves defaults out, so they are part of its format."""
    if isinstance(value, msgspec.Struct) or is_dataclass(value):
        names = getattr(value, "__struct_fields__", None) or [it.name for it in fields(value)]
        own = {name: spelled_out(getattr(value, name)) for name in names}
        return {"class": type(value).__name__} | own
    if isinstance(value, dict):
        return {str(key): spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spelled_out(item) for item in value]
    return value.hex() if isinstance(value, bytes) else value


def without_new_fields(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_new_fields(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_fields, now, then))
    return now


def copy_to_postgres(url):
    """The first release's rows, in the tables that it made there."""
    with closing(sqlite3.connect(":memory:")) as source, psycopg.connect(url) as target:
        source.executescript((STORED / "sqlite.sql").read_text(encoding="utf-8"))
        target.execute((STORED / "postgres.sql").read_text(encoding="utf-8"))
        for table in ("treadle_format", "treadle_sessions", "treadle_events"):
            with target.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in source.execute(f"SELECT * FROM {table}"):
                    copy.write_row(row)


ON_POSTGRES = pytest.param("postgres", marks=pytest.mark.needs("initdb"))


@pytest.fixture(params=["jsonl", "sqlite", ON_POSTGRES, "export"])
async def store(request, tmp_path):
    store = open_store(tmp_path / "log.db" if request.param == "sqlite" else tmp_path)
    if request.param == "postgres":
        copy_to_postgres(url := request.getfixturevalue("postgres_url"))
        store = open_store(url)
    elif request.param == "jsonl":
        shutil.copy(STORED / "alice.jsonl", tmp_path)
    elif request.param == "sqlite":
        with closing(sqlite3.connect(tmp_path / "log.db")) as database:
            database.executescript((STORED / "sqlite.sql").read_text(encoding="utf-8"))
    else:
        await import_session(store, (STORED / "export.json").read_bytes())
    yield store
    await store.aclose()


def test_every_kind_of_event_is_in_a_stored_log():
    logs = STORED.parent.glob("format_*/*.jsonl")
    lines = [line for log in logs for line in log.read_bytes().splitlines()[1:]]
    assert {json.loads(line)["type"] for line in lines} >= {
        kind.__name__ for kind in get_args(LogEvent)
    }


async def test_each_event_means_what_it_did(store):
    then = json.loads((STORED / "meaning.json").read_bytes())
    del then[0]["id"]  # An import gives the first event a new one.
    assert without_new_fields(spelled_out(await store.read("alice")), then) == then


async def test_the_conversation_goes_on(store):
    model = ScriptedModel("Goodbye.")
    agent = Agent(model, name="desk", store=store)
    (listed,) = await agent.sessions()
    assert (listed.id, listed.owner) == ("alice", "alice")
    state = await agent.session("alice").state()
    assert [turn.ended.status for turn in state.turns] == ["completed", "failed", "cancelled"]
    assert state.plugin_data == {"todos": [{"text": "Refund", "status": "completed"}]}
    assert [call.name for call in state.unknown.values()] == ["wire"]
    assert [call.tool for call in await agent.unsettled()] == ["wire"]

    assert (await agent.run("Thanks", session="alice")).text == "Goodbye."
    sent = repr(model.requests[0].messages)
    for kept in ("Alice wants 49 € back.", "Refunded 退款.", "It is on its w", "Thanks"):
        assert kept in sent


async def test_a_log_of_format_2_opens(tmp_path):
    shutil.copy(STORED.with_name("format_2") / "bob.jsonl", tmp_path)
    async with Agent(ScriptedModel(), name="desk", store=tmp_path) as agent:
        result = await agent.run("Refund 1042", session="bob", id="m1")
        inner, _ = (await agent.session("bob").state()).turns[0].results
    assert (result.text, inner.outcome) == ("It may have gone through.", "not_run")


async def test_a_waiting_workflow_of_format_2_goes_on(tmp_path):
    def pay(cents: int) -> dict[str, int]:
        raise AssertionError("It has been paid.")

    async def billing(flow, cents: int) -> str:
        receipt = await flow.call(pay, cents=cents)
        return f"{receipt} {await flow.receive('first')} {await flow.receive('second')}"

    shutil.copy(STORED.with_name("format_2") / "run.jsonl", tmp_path)
    async with Workflow(billing, store=tmp_path) as workflow:
        assert (await workflow.session("run").signal("second", 2)).output == "{'paid': 5} 1 2"


async def test_a_conversation_of_format_2_stays_with_the_agent_it_was_handed_to(tmp_path):
    shutil.copy(STORED.with_name("format_2") / "team.jsonl", tmp_path)
    billing = Agent(model := ScriptedModel("Paid."), name="billing")
    async with Agent(ScriptedModel(), name="triage", handoffs=[billing], store=tmp_path) as triage:
        assert (await triage.run("And?", session="team")).agent == "billing"
    assert [it.text for it in model.requests[0].messages[:3]] == ["Hello", "Hi.", "MY BILL"]
