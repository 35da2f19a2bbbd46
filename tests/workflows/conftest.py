import pytest

from treadle import Workflow, tool


class World:
    """What workflows change. Each tool's effects are in `done`, in order."""

    def __init__(self):
        self.done = []

        async def pay(to: str, cents: int = 100) -> str:
            self.done.append(to)
            return f"receipt {len(self.done)}"

        async def mail(to: str) -> None:
            self.done.append(f"mail {to}")

        self.pay, self.mail = tool(pay), tool(mail)


@pytest.fixture
def world():
    return World()


@pytest.fixture
async def deploy(tmp_path):
    """Workflows of one name on one SQLite file. Each has its own store, as a new process would."""
    made = []

    def make(function, **arguments):
        arguments = {"name": "flow", "store": tmp_path / "runs.db"} | arguments
        made.append(Workflow(function, **arguments))
        return made[-1]

    yield make
    for workflow in made:
        await workflow.aclose(grace=0)
