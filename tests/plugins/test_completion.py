import pytest

from tests.support.server import Call, Server
from treadle import Agent, ConfigError, LimitReached
from treadle.plugins import Completion, Todos, identity, working_rules


async def test_the_model_is_told_why_until_the_check_passes():
    async def cites(turn):
        return turn.deps in turn.progress.text or "Name your source."

    async with Server("Yes.", "Yes, says Ann.") as server:
        result = await Agent(server.model(), plugins=[Completion(cites)], deps="Ann").run("Is it?")
    assert "Name your source." in server.requests[1].body["messages"][-1]["content"]
    assert result.text == "Yes, says Ann."


async def test_a_check_that_never_passes_is_no_success():
    check = Completion(lambda: False, message="Tests fail.", max_reminders=2)
    async with Server(default="Done.") as server:
        with pytest.raises(LimitReached, match="Tests fail") as raised:
            await Agent(server.model(), plugins=[check]).run("Go")
    assert raised.value.result.status == "failed" and len(server.requests) == 3


@pytest.mark.parametrize(
    ("check", "error"),
    [
        (lambda: None, ConfigError),
        (lambda: 1, ConfigError),
        (lambda: "", LimitReached),
        (lambda: 1 / 0, ZeroDivisionError),
    ],
)
async def test_only_true_passes(check, error):
    async with Server(default="Done.") as server:
        with pytest.raises(error):
            await Agent(server.model(), plugins=[Completion(check)]).run("Go")


@pytest.mark.parametrize("check", ["pytest", lambda a, b: True])
def test_what_cannot_be_a_check_is_refused(check):
    with pytest.raises(ConfigError, match="Completion"):
        Completion(check)


async def test_the_builders_make_instructions():
    instructions = [identity("Ada", "a coding assistant."), working_rules("Use tabs.")]
    async with Server("Hello.") as server:
        await Agent(server.model(), instructions=instructions).run("Hi")
    system = server.requests[0].system
    assert system.startswith("You are Ada, a coding assistant.\n")
    assert "- Verify your work" in system and system.endswith("\n- Use tabs.")


async def test_reminders_of_todos_use_up_none_of_a_checks():
    todo = Call("write_todos", {"todos": [{"text": "Look"}]})
    script = todo, "Done.", Call("write_todos", {"todos": []}), "Done.", "Done, says Ann."
    cites = Completion(lambda turn: "Ann" in turn.progress.text, max_reminders=1)
    async with Server(*script) as server:
        result = await Agent(server.model(), plugins=[Todos(), cites]).run("Go")
    assert result.text == "Done, says Ann."


async def test_each_check_counts_its_own_reminders():
    def says(word):
        return Completion(lambda turn: word in turn.progress.text, max_reminders=1)

    async with Server("Done.", "Ann", "Ann and Bo") as server:
        result = await Agent(server.model(), plugins=[says("Ann"), says("Bo")]).run("Go")
    assert result.text == "Ann and Bo"
