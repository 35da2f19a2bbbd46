import pytest

from treadle import (
    ConfigError,
    Image,
    Prompt,
    Skill,
    System,
    ToolError,
    UseSkillTool,
    load_skills,
    render,
)

CLEAN = "---\nname: refunds\ndescription: Use when money goes back.\n---\n\nStep 1.\n---\nStep 2.\n"


def write(path, content=CLEAN):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.replace("---\n", "---  \t\n\n", 2),
        CLEAN.replace("name:", "Name :").replace("description: ", "DESCRIPTION:"),
        CLEAN.replace("Use when money", ">-\n  Use when\n  money"),
        CLEAN.replace("Use when money", "|\n  Use when\n  money"),
        CLEAN.replace("Use when money", "\n\tUse when\n\tmoney"),
        CLEAN.replace("refunds", "'refunds' # A comment.\n# Another."),
        CLEAN.replace("name", "  name").replace("description", "  description"),
        CLEAN.replace("name", "hint: [a] [b]\ntags:\n- x\nmetadata:\n  by: me\nname"),
        CLEAN.replace("name: refunds\n", ""),
    ],
)
def test_a_skill_is_read_as_people_save_it(tmp_path, text):
    skill = Skill(write(tmp_path / "refunds.md", text))
    assert (skill.name, skill.description) == ("refunds", "Use when money goes back.")
    assert skill.body == "Step 1.\n---\nStep 2."


@pytest.mark.parametrize(
    "words",
    ["Use when: x", "no", "1.10", "Fix #12 in C#", "[beta] Forms", '"Fast" mode', "`x` *y* 😀"],
)
def test_an_unquoted_description_is_kept_whole(tmp_path, words):
    assert Skill(write(tmp_path / "a.md", f"---\ndescription: {words}\n---")).description == words


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Just text.", "two lines of ---"),
        ("---\nname: a\ndescription: b\n", "two lines of ---"),
        ("---\nname: a\n---\n", "needs a description"),
        ("---\nname: a\ndescription: 'b\n---\n", "not YAML at line 3"),
        ("---\nname: [a]\ndescription: b\n---\n", "name must be text"),
        ("---\ndescription: a\ndescription: b\n---\n", "description twice"),
        pytest.param("---\nx: " + "[" * 900 + "\n---\n", "too deeply", id="deep"),
        ('---\ndescription: "\\U99999999"\n---\n', "bad escape"),
        pytest.param(CLEAN.encode("utf-16"), "save it as UTF-8", id="utf-16"),
        pytest.param(CLEAN + "x" * 1_000_000, "larger than", id="huge"),
    ],
)
def test_a_skill_that_cannot_be_read_is_named(tmp_path, content, words, caplog):
    write(tmp_path / "bad" / "SKILL.md", content)
    with pytest.raises(ConfigError, match=rf"bad.SKILL\.md: .*{words}"):
        load_skills(tmp_path)
    good = write(tmp_path / "good.md")
    assert [skill.path for skill in load_skills(tmp_path)] == [good]
    assert "SKILL.md" in caplog.text


def test_hidden_folders_are_searched_only_if_no_other_has_a_skill(tmp_path):
    hidden = write(tmp_path / ".agents" / "skills" / "a" / "SKILL.md")
    write(tmp_path / ".github" / "bug.md", "---\ndescription: An issue template.\n---\n")
    assert [skill.path for skill in load_skills(tmp_path)] == [hidden]
    shown = write(tmp_path / "b" / "SKILL.md")
    assert [skill.path for skill in load_skills(tmp_path)] == [shown]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match="nowhere"):
        load_skills(tmp_path / "nowhere")


def test_files_and_folders_are_found_at_any_depth(tmp_path):
    for path in ("a.md", "b/skill.md", "group/c/SKILL.md"):
        write(tmp_path / path, "---\ndescription: x\n---\n")
    for path in ("README.md", "b/notes.md", ".git/x.md", "logo.png"):
        write(tmp_path / path, "Not a skill.")
    (tmp_path / "group" / "loop").symlink_to(tmp_path)
    assert [skill.name for skill in load_skills(tmp_path)] == ["a", "b", "c"]


def test_the_body_is_shown_only_once_the_skill_is_resolved(tmp_path):
    path = write(tmp_path / "refunds.md")
    prompt = Prompt(System("Be brief."), Skill(path), UseSkillTool())
    listed = render(prompt)
    assert listed.system.endswith("\n- refunds: Use when money goes back.")
    assert [(each.name, each.spec.parameters["required"]) for each in listed.tools] == [
        ("use_skill", ["skill_name"])
    ]
    resolved = render(prompt, resolve_skills=["refunds"]).system
    assert resolved == "Be brief.\n\n# Skill: refunds\n\nStep 1.\n---\nStep 2."
    assert render(prompt, resolve_skills=True).system == resolved
    assert render(System("Be brief.", Skill(path, resolve=True))).system == resolved
    with pytest.raises(ConfigError, match=r"Unknown skill 'returns'.*Known: refunds"):
        render(prompt, resolve_skills=["returns"])


def test_two_skills_cannot_share_a_name(tmp_path):
    first, second = write(tmp_path / "a.md"), write(tmp_path / "b.md")
    assert render([Skill(first), Skill(first)]).system.count("refunds") == 1
    with pytest.raises(ConfigError, match=r"a\.md and .*b\.md"):
        render([Skill(first), Skill(second)])


@pytest.fixture
def skill(tmp_path):
    folder = write(tmp_path / "refunds" / "SKILL.md").parent
    write(folder / "forms" / "a.txt", "\ufeffForm A")
    write(folder / "logo.png", b"\x89PNG\r\n\x1a\n")
    write(folder / ".env", "secret")
    (folder / "link").symlink_to(write(tmp_path / "outside.txt", "secret"))
    (folder / "up").symlink_to(tmp_path)
    return Skill(folder)


def test_resources_are_listed_and_read(skill):
    assert skill.instructions.endswith("Resources of this skill:\n- logo.png\n- forms/a.txt")
    assert skill.read("./forms/a.txt") == skill.read("forms\\a.txt") == "Form A"
    assert skill.read("logo.png") == Image(b"\x89PNG\r\n\x1a\n", "image/png", name="logo.png")


@pytest.mark.parametrize(
    "path", ["../outside.txt", "{}/outside.txt", "link", "up/outside.txt", ".env", "", "a\0", "C:x"]
)
def test_nothing_outside_the_folder_is_read(skill, tmp_path, path):
    with pytest.raises(ToolError, match=r"Known: forms/a\.txt, logo\.png"):
        skill.read(path.format(tmp_path))


def test_a_single_file_cannot_read_its_neighbours(tmp_path):
    write(tmp_path / "outside.txt", "secret")
    with pytest.raises(ToolError, match="Known: none"):
        Skill(write(tmp_path / "refunds.md")).read("outside.txt")
