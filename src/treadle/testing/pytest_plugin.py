"""The `fake_models` fixture. pytest loads this in every run, so it imports nothing up front."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from treadle.testing.fakes import FakeModels

_ACTIVE: "pytest.StashKey[FakeModels]" = pytest.StashKey()


@pytest.fixture
def fake_models(request: pytest.FixtureRequest) -> "Iterator[FakeModels]":
    """Answer every model's requests from `fake_models.script(...)`, and reach no real model."""
    from treadle.models.adapter import intercept
    from treadle.testing.fakes import FakeModels

    __tracebackhide__ = True
    fakes = request.node.stash[_ACTIVE] = FakeModels()
    with intercept(fakes):
        yield fakes
    del request.node.stash[_ACTIVE]
    fakes.check(unused=False)  # Requests of a test that failed first, or of a later teardown.


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Runs once the test's body has passed, so that a wrong script is the test's own failure."""
    __tracebackhide__ = True
    if fakes := item.stash.get(_ACTIVE, None):
        fakes.check()
