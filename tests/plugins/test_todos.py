import pytest

from tests.support.server import Call, Server
from tests.support.workbench import Workbench
from treadle import Agent, LimitReached, Principal
from treadle.plugins import Todos


def plan(**statuses):
    return Call("write_todos", {"todos": [{"text": k, "status": v} for k, v in statuses.items()]})


async def test_a_turn_cannot_end_while_a_todo_is_open():
    script = plan(wash="completed", dry="pending"), "Done?", plan(dry="completed"), "Done."
    async with Server(*script) as server:
        agent = Agent(server.model(), plugins=[Todos()], store="memory")
        ann = Principal("ann")
        result = await agent.run("Go", session="a", principal=ann)
    reminder = server.requests[2].body["messages"][-1]["content"]
    assert "- dry" in reminder and "wash" not in reminder
    assert result.text == "Done."
    state = await agent.session("a", principal=ann).state()
    assert state.plugin_data["todos"] == [{"text": "dry", "status": "completed"}]


async def test_a_model_that_will_not_finish_fails_and_the_list_outlasts_the_agent(tmp_path):
    options = {"plugins": [Todos(max_reminders=2)], "store": tmp_path / "a.db"}
    async with Server(plan(dry="in_progress"), default="Done.") as server:
        async with Agent(server.model(), **options) as agent:
            with pytest.raises(LimitReached, match="todos open: dry") as raised:
                await agent.run("Go", session="a")
        assert raised.value.result.status == "failed" and len(server.requests) == 4
        async with Agent(server.model(), **options) as agent:
            assert (await agent.run("Go", session="b")).status == "completed"
            server.script.extend(["Done?", plan(), "Dropped."])
            assert (await agent.session("a").resume()).text == "Dropped."


@pytest.mark.parametrize(
    ("todos", "said"),
    [
        ([{"text": " "}], "Todo 1 needs a text"),
        ([{"text": "a", "status": "nearly"}], "in_progress"),
        ([{"text": "a"}] * 101, "at most 100"),
    ],
)
async def test_a_bad_list_is_refused_and_the_old_one_kept(todos, said):
    bench = Workbench(Todos())
    await bench.write_todos(todos=[{"text": "old"}])
    assert said in (await bench.write_todos(todos=todos)).text
    state = await bench.agent.session("one").state()
    assert state.plugin_data["todos"] == [{"text": "old", "status": "pending"}]
