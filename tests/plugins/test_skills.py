import pytest

from tests.support.server import Call, Server
from treadle import Agent, Principal, ScriptedModel, Skill, UseSkillTool, load_skills
from treadle.plugins.skills import Skills

USE = Call("use_skill", {"skill_name": "refunds"})


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "skills/refunds").mkdir(parents=True)
    (tmp_path / "skills/refunds/SKILL.md").write_text(
        "---\ndescription: Money back.\n---\nAsk why."
    )
    (tmp_path / "skills/refunds/limits.txt").write_text("200 EUR")
    (tmp_path / "skills/tone.md").write_text("---\ndescription: How to write.\n---\nBe warm.")
    return tmp_path / "skills"


def read(path):
    return Call("read_skill_resource", {"skill_name": "refunds", "path": path})


@pytest.mark.parametrize("as_plugin", [True, False])
async def test_a_skill_loads_with_no_scope_and_leaves_the_prefix_alone(folder, as_plugin):
    if as_plugin:
        options = {"plugins": [Skills(folder)]}
    else:
        options = {"instructions": [load_skills(folder), UseSkillTool()]}
    async with Server(USE, read("limits.txt"), "Done.") as server:
        await Agent(server.model(), **options).run("Refund me.", principal=Principal("ann"))
    first, _, last = server.requests
    assert "- refunds: Money back.\n- tone: How to write." in first.system
    assert "Ask why." not in first.system
    assert (last.system, last.body["tools"]) == (first.system, first.body["tools"])
    assert "Ask why." in last.results[0] and last.results[1] == "200 EUR"


async def test_the_model_is_told_what_there_is_when_it_asks_for_something_else(folder):
    calls = [Call("use_skill", {"skill_name": "returns"}), read("../tone.md")]
    async with Server(calls, "Sorry.") as server:
        await Agent(server.model(), plugins=[Skills(folder)]).run("Refund me.")
    unknown, outside = server.requests[1].results
    assert "Known: refunds, tone" in unknown and "Known: limits.txt" in outside


async def test_a_resolved_skill_is_in_the_prompt_from_the_start(folder):
    async with Server("Hello.") as server:
        plugin = Skills(Skill(folder / "tone.md", resolve=True))
        await Agent(server.model(), plugins=[plugin]).run("Hi")
    assert "Be warm." in server.requests[0].system


async def test_an_empty_folder_adds_nothing(tmp_path):
    async with Server("Hello.") as server:
        await Agent(server.model(), plugins=[Skills(tmp_path)]).run("Hi")
    assert (server.requests[0].system, server.requests[0].tools) == ("", [])


def test_a_broken_skill_or_a_second_of_one_name_costs_only_itself(folder, caplog):
    (folder / "broken.md").write_text("No front matter.")
    (folder / "voice.md").write_text("---\nname: tone\ndescription: Again.\n---\n")
    assert list(Skills(folder).skills) == ["refunds", "tone"]
    assert "broken.md" in caplog.text and "voice.md" in caplog.text


async def use(folder, tool, **arguments):
    async with Agent(ScriptedModel(), plugins=[Skills(folder)]) as agent:
        return (await agent.call(tool, arguments)).calls[0]


async def test_a_long_skill_is_given_whole(folder):
    body = "\n".join(f"Rule {number}." for number in range(9000))
    (folder / "law.md").write_text(f"---\ndescription: Rules.\n---\n{body}")
    assert (await use(folder, "use_skill", skill_name="law")).text.endswith(f"\n\n{body}")


async def test_a_link_may_lead_to_another_loaded_skill_and_nowhere_else(folder):
    (folder / "returns").mkdir()
    (folder / "returns/SKILL.md").write_text("---\ndescription: Goods back.\n---\n")
    (folder / "refunds/.env").write_text("KEY=1")
    (folder / "notes.txt").write_text("Private")
    paths = ["../refunds/limits.txt", "../refunds/.env", "../notes.txt"]
    got = [await use(folder, "read_skill_resource", skill_name="returns", path=it) for it in paths]
    assert [it.outcome for it in got] == ["ok", "error", "error"]
    assert got[0].text == "200 EUR"


async def test_a_user_only_skill_is_for_the_command_and_not_the_model(folder):
    (folder / "ship").mkdir()
    (folder / "ship/SKILL.md").write_text(
        "---\ndescription: Deploy.\nDisable-Model-Invocation: True\n---\nPush the tag."
    )
    assert (await use(folder, "use_skill", skill_name="ship")).is_error
    assert (
        await use(folder, "read_skill_resource", skill_name="refunds", path="../ship/SKILL.md")
    ).is_error
    async with Agent(model := ScriptedModel("Done."), plugins=[Skills(folder)]) as agent:
        await agent.commands["skill"].run(session := agent.session(), "ship v2")
        await session.wait()
    assert "Deploy" not in model.requests[0].system
    assert model.requests[0].messages[0].text.endswith("Push the tag.\n\nv2")


@pytest.mark.parametrize("as_function", [True, False])
@pytest.mark.parametrize("own", [[], ["tone.md"], ["tone.md", "refunds"]])
async def test_the_plugin_and_use_skill_tool_share_one_tool(folder, own, as_function):
    tree = [[Skill(folder / name) for name in own], UseSkillTool()]
    plugin = Skills(folder / "refunds" if own else folder)
    async with Server([USE, Call("use_skill", {"skill_name": "tone"})], "Done.") as server:
        instructions = (lambda context: tree) if as_function else tree
        await Agent(server.model(), instructions=instructions, plugins=[plugin]).run("Hi")
    refunds, tone = server.requests[1].results
    assert "Ask why." in refunds and "Be warm." in tone
    assert server.requests[0].tools == ["use_skill", "read_skill_resource"]
