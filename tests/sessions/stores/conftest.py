import pytest

from tests.support.postgres import postgres, postgres_url  # noqa: F401
from tests.support.stores import separate
from treadle.sessions.stores import open_store


@pytest.fixture
def where(kind, request, tmp_path):
    """The setting that names an empty store of the test's `kind`."""
    if kind == "postgres":
        return request.getfixturevalue("postgres_url")
    folder = tmp_path / "new" / "store"
    return {"memory": "memory", "jsonl": f"{folder}/", "sqlite": f"{folder}/log.db"}[kind]


@pytest.fixture
async def store(where):
    store = open_store(where)
    yield store
    await store.aclose()


@pytest.fixture
async def other(where):
    """A second store object on the same data."""
    store = separate(where)
    yield store
    await store.aclose()
