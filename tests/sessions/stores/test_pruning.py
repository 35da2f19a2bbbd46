"""Deleting by age takes nothing that is new."""

import pytest

from tests.support.stores import kinds, notes
from treadle import ConfigError, delete_idle_sessions, fork_session
from treadle.types.events import CancelAsked, SessionStarted

pytestmark = kinds("memory", "jsonl", "sqlite", "postgres")


@pytest.fixture(autouse=True)
async def old(store):
    await store.append("old", [SessionStarted("desk", at=1), CancelAsked(at=2)], after=0)


async def test_a_new_fork_of_an_old_session_is_kept(store):
    fork = await fork_session(store, "old")
    assert await delete_idle_sessions(store, 3600) == ["old"]
    assert await store.read(fork)


@pytest.mark.parametrize("moment", ["claim", "delete"])
async def test_what_is_sent_at_the_last_moment_saves_its_session(store, monkeypatch, moment):
    real = getattr(store, moment)

    async def overtaken(*arguments):
        await store.append("old", notes("sent"), after=2)
        return await real(*arguments)

    monkeypatch.setattr(store, moment, overtaken)
    assert await delete_idle_sessions(store, 3600) == []
    assert len(await store.read("old")) == 3


async def test_a_negative_age_is_refused(store):
    with pytest.raises(ConfigError, match="zero or more"):
        await delete_idle_sessions(store, -3600)
