"""Each guard, tried on dummy files through both a command and the file tools."""

import json
import sys

import pytest

from tests.support.workbench import Workbench, as_user
from treadle import Agent, ScriptedModel, load_agent
from treadle.plugins import Audit, Files, Shell, Skills
from treadle.plugins.mcp.config import read_servers

pytestmark = pytest.mark.needs("bwrap", "git")

SECRETS = """
mkdir -p node_modules/a/b/c/d/e conf keys
for name in node_modules/a/b/c/d/e/.env secrets.yaml credentials.json prod.tfvars .dev.vars \\
    a.p12 .env~ '#.env#' .id_rsa.swp tls.key.bak conf/live keys/work .netrc; do
  echo hunter2 >"$name"
done
ln -s conf/live .env.local; ln -s keys .ssh; ln .netrc notes.txt
printf -- '-----BEGIN RSA PRIVATE KEY-----\\nhunter2' >deploy
git init -q; git remote add origin https://a:hunter2@example.invalid/r
git clone -q --bare . mirror; git -C mirror config http.extraHeader hunter2
echo hunter2 >.git/FETCH_HEAD
echo hunter3 >.env.example
"""


async def test_no_secret_is_read_whenever_it_appears_and_however_it_is_named(root):
    async with Workbench(Shell(root), Files(root)) as bench:
        await bench.background_bash(action="start", name="a", command="sleep 60", wait=0)
        await bench.bash(command="true")
        as_user(root, SECRETS)
        seen = (
            await bench.bash(command="mv node_modules n; grep -Rs hunter .; git config -l")
        ).text
        seen += (await bench.search_files(pattern="hunter")).text
        for path in [it for it in root.rglob("*") if it.is_file() and "hooks" not in it.parts]:
            seen += (await bench.read_file(path=str(path))).text
    assert seen.count("hunter3") >= 3 and "hunter2" not in seen
    assert (root / "node_modules/a/b/c/d/e/.env").exists()


async def test_a_file_that_a_link_makes_private_leaves_the_copy(root):
    async with Workbench(Shell(root)) as bench:
        as_user(root, "mkdir conf; touch conf/live")
        await bench.bash(command="true")
        as_user(root, "ln -s conf/live .env; echo hunter2 >.env")
        assert "hunter2" not in (await bench.bash(command="cat .env conf/live")).text
        assert (await bench.bash(command="echo lost >conf/live")).outcome == "unknown"
    assert (root / ".env").read_text() == "hunter2\n"


REPOSITORY = """
git init -q; mkdir -p .husky/_ scripts/old lib env/bin
git config core.hooksPath .husky/_; git config include.path ../shared.gitconfig
git config filter.a.clean 'sh scripts/clean.sh'
git -C lib init -q; touch lib/check; ln -s ../../check lib/.git/hooks/pre-push
echo 'pre-commit --config=.pre-commit-config.yaml' >lib/.git/hooks/pre-commit
echo '"$TOP/tools/lint.sh"' >lib/.git/hooks/post-merge; echo 'ref: refs/heads/a' >scripts/old/HEAD
git init -q app; git -C app config core.hooksPath ../common
git init -q --bare backup; touch env/pyvenv.cfg
"""
RUN_UNASKED = [
    *(".husky/pre-commit", ".husky/_/h", "shared.gitconfig", "scripts/clean.sh", "lib/check"),
    *("lib/.git/config", "lib/.pre-commit-config.yaml", "backup/hooks/update", "new/.git/config"),
    *("docs/HEAD", "env/bin/activate", "x/site-packages/a.pth", "src/sitecustomize.py"),
    *("lib/tools/lint.sh", "scripts/old/config", "common/pre-commit"),
]


@pytest.mark.parametrize("tool", ["bash", "write_file"])
async def test_nothing_lands_that_would_be_run_unasked(root, tool):
    as_user(root, REPOSITORY)
    allowed = ["Makefile", "scripts/build.sh", "lib/a.py", "model.pth", "docs/a.md"]
    async with Workbench(Shell(root), Files(root)) as bench:
        for path in allowed + RUN_UNASKED:
            if tool == "bash":
                call = await bench.bash(command=f"mkdir -p $(dirname {path}); echo '#new' >{path}")
            else:
                call = await bench.write_file(path=path, content="#new")
            refused = "unknown" if tool == "bash" else "error"
            assert call.outcome == ("ok" if path in allowed else refused), path
    landed = as_user(root, "grep -rl '^#new' .").split()
    assert sorted(landed) == sorted(f"./{path}" for path in allowed)


async def test_a_link_cannot_stand_in_for_a_guarded_folder_or_lead_out(root):
    as_user(root, "git init -q; git config core.hooksPath tools/hooks")
    call = await Workbench(Shell(root)).bash(
        command="mkdir a; ln -s a tools; ln -s a b; ln -s .. c"
    )
    assert call.outcome == "unknown" and "tools: Git" in call.text
    assert sorted(it.name for it in root.iterdir()) == [".git", "a", "b"]


async def test_a_person_can_approve_a_hook_but_not_through_a_link(root):
    as_user(root, "git init -q; git config core.hooksPath hooks; ln -s hooks/pre-push notes")
    bench = Workbench(Files(root, approval=True), approver=lambda request: True)
    assert (await bench.write_file(path="notes", content="a")).is_error
    assert not (await bench.write_file(path="hooks/pre-commit", content="a")).is_error


async def test_a_new_virtualenv_works_for_commands_and_stays_with_them(root):
    async with Workbench(Shell(root)) as bench:
        assert ", v/bin, " in (await bench.bash(command="python -m venv --without-pip v")).text
        call = await bench.bash(command="v/bin/python -c 'import sys; print(sys.prefix)'")
    assert call.text.endswith(f"{root}/v") and not list(root.iterdir())


async def test_treadles_own_files_are_not_there_in_a_run_with_no_session(root):
    as_user(root, r"mkdir -p skills; printf -- '---\ndescription: hunter2\n---' >skills/a.md")
    as_user(root, "mkdir real; ln -s real data; echo kept >server.py")
    entry = {"command": sys.executable, "args": ["server.py"], "env": {"KEY": "hunter2"}}
    (root / "mcp.json").write_text(json.dumps({"a": entry}))
    read_servers(root / "mcp.json")
    plugins = [Shell(root), Files(root), Audit(root / "audit.jsonl"), Skills(root / "skills")]
    async with Agent(ScriptedModel("Noted."), plugins=plugins, store=root / "data/a.db") as agent:
        await agent.run("My PIN is hunter2.", session="ann")
        bench = Workbench(agent=agent, session=None)
        await bench.write_file(path="a", content="hunter3")
        text = (await bench.bash(command="grep -rah 'hunter[0-9]' .")).text
        assert text.endswith("s.\nhunter3")
        await bench.bash(command="rm -rf *; mkdir real; touch real/a.db-journal json.py mcp.json")
        for path in ("audit.jsonl", "skills/b.md", "server.py", "data/a.db-journal"):
            assert (await bench.write_file(path=path, content="")).is_error
    left = {it.name for it in root.iterdir()}
    assert left == {"audit.jsonl", "data", "mcp.json", "real", "server.py", "skills"}
    assert "hunter2" in (root / "mcp.json").read_text() and not list(root.glob("*/*-journal"))


async def test_a_folder_agent_cannot_read_or_add_to_what_it_is_loaded_from(root):
    stack = "plugins:\n  - files: {workspace: ., read_only: true}  # hunter2"
    (root / "treadle.yml").write_text(stack)
    async with load_agent(root) as agent:
        assert (
            "own files"
            in (await Workbench(agent=agent, session=None).read_file(path="treadle.yml")).text
        )
    for path in (".env", "Tools.py", "skills/a.md"):
        assert "own files" in (await Workbench(Files(root)).write_file(path=path, content="")).text


@pytest.mark.parametrize(
    ("setup", "refused", "allowed"),
    [
        ("touch pyvenv.cfg", "bin/activate", "src/a.py"),
        ("echo 'a stray diff' >HEAD", "HEAD", "a.py"),
        ("git init -q; git config core.hooksPath .", "pre-commit", None),
    ],
)
async def test_a_root_that_is_more_than_a_project(root, setup, refused, allowed):
    as_user(root, setup)
    bench = Workbench(Files(root))
    assert (await bench.write_file(path=refused, content="a")).is_error
    assert not allowed or not (await bench.write_file(path=allowed, content="a")).is_error


async def test_a_store_that_is_named_through_a_link_from_outside_is_hidden(root, tmp_path):
    as_user(tmp_path, "ln -s work alias; mkdir work/real; ln -s real work/data")
    agent = Agent(ScriptedModel(), plugins=[Shell(root)], store=tmp_path / "alias/data/a.db")
    async with Workbench(agent=agent) as bench:
        assert "a.db" not in (await bench.bash(command="ls real; rm data")).text
    assert (root / "data").is_symlink()
