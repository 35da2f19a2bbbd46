import pytest

from tests.support.workbench import Workbench
from treadle.plugins import Shell


@pytest.fixture(
    params=[pytest.param(True, marks=pytest.mark.needs("bwrap", "nsenter")), False],
    ids=["sandboxed", "unsandboxed"],
)
def sandbox(request):
    return request.param


@pytest.fixture
def shell(tmp_path, sandbox):
    return Shell(tmp_path, sandbox=sandbox, allow=["*"])


@pytest.fixture
async def bench(shell):
    async with Workbench(shell) as bench:
        yield bench
