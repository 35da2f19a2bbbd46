"""Commands get git's history, and nothing that a private file ever held."""

import pytest

from tests.support.workbench import Workbench, as_user
from treadle.plugins import Files, Shell, Workspace
from treadle.plugins.kit import PRIVATE, reserve

pytestmark = pytest.mark.needs("bwrap", "git")

PAST = r"""
git init -q; mkdir -p app 'é b' conf; touch app/__init__.py empty.key; echo one >app/a.py
for name in .env 'é b/old.pem' conf/live mcp.json; do echo "hunter2 $name" >"$name"; done
printf -- '-----BEGIN EC PRIVATE KEY-----\nhunter2' >deploy; ln -s conf/live .env.local
git add .; git commit -qm first; git tag -a v1 -m v1
git rm -qr 'é b' deploy empty.key; echo two >app/a.py; git commit -qam second; git gc -q
echo 'hunter2 amended' >notes; git add notes; git commit -qm third; git reset -q --hard HEAD~
echo 'hunter2 stashed' >.netrc; git stash -qu
echo 'hunter2 staged' >.env; git add .env
"""
EVERYTHING = "git cat-file --batch-all-objects --batch; git show HEAD:.env; grep -rs hunter ."


async def said(bench, command):
    return (await bench.bash(command=command)).text.partition("\n")[2]


@pytest.mark.parametrize(("folder", "per"), [(".", None), ("api", None), (".", "session")])
async def test_no_version_of_a_private_file_is_read_and_git_still_works(root, folder, per):
    as_user(root, f"mkdir -p {folder}; cd {folder}; {PAST}")
    reserve(root / folder / "mcp.json")
    async with Workbench(Shell(Workspace(root, per=per, home=per and root.parent / "h"))) as bench:
        seen = await said(bench, f"cd {folder}; ({EVERYTHING}) | tr -d '\\0'")
        assert "one\n" in seen and "hunter2" not in seen
        log = await said(bench, f"cd {folder}; git log -p && git show v1:app/a.py")
        assert "+two" in log and "+[This file is private" in log and log.endswith("\none")
        assert await said(bench, f"cd {folder}; git status -s; git diff") == "M  .env"


async def test_what_the_user_commits_later_is_judged_too(root):
    async with Workbench(Shell(root), Files(root)) as bench:
        await bench.bash(command="true")
        as_user(root, "git init -q; git config core.compression 0")
        assert "No commits yet" in await said(bench, "git status")
        for n in range(3):
            as_user(root, f"echo hunter2 {n} >.env; echo open{n} >a; git add .; git commit -qm {n}")
            assert await said(bench, "git status -s; git show HEAD:a") == f"open{n}"
        as_user(root, "git clone -q --bare . copy; git gc -q")
        assert await said(bench, "git -C copy show HEAD~:a") == "open1"
        assert "hunter2" not in await said(bench, f"{EVERYTHING}; cd copy; {EVERYTHING}")
        for path in root.glob("*/objects/*/*"):
            assert "private" in (await bench.read_file(path=str(path))).text


@pytest.mark.parametrize("made", ["init", "init --object-format=sha256", "shallow", "partial"])
async def test_a_private_file_stays_so_under_the_names_that_it_had_later(root, tmp_path, made):
    past = """echo hunter2 >.env; git add .; git commit -qm a; git mv .env .env.example
        git commit -qm b; git checkout -qb side; echo side >a; git add .; git commit -qm c
        git checkout -q -; echo blank >.env.example; git commit -qam d
        git merge -q --no-commit side; echo merged >b; echo hunter2 too >b.key; git add .
        git commit -qm e; git config uploadpack.allowFilter true"""
    if option := {"shallow": "--depth=1", "partial": "--filter=blob:none"}.get(made):
        as_user(tmp_path, f"git init -q origin; cd origin; {past}")
        as_user(root, f"git clone -q {option} file://{tmp_path}/origin .")
    else:
        as_user(root, f"git {made} -q; {past}; git update-index --split-index")
    async with Workbench(Shell(root)) as bench:
        assert "hunter2" not in await said(bench, EVERYTHING)
        assert await said(bench, "git status -s; git show @:a @:b") == "side\nmerged"


@pytest.mark.parametrize("kind", ["", "--bare"])
async def test_a_repository_that_is_moved_away_and_back_is_whole(root, kind):
    as_user(root, "git init -q ../o; cd ../o; echo hi >a; git add .; git commit -qm a")
    as_user(root, f"git clone -q {kind} ../o lib")
    async with Workbench(Shell(root)) as bench:
        for there, move in [(True, ":"), (False, "mv lib .."), (True, "mv ../lib .")]:
            as_user(root, move)
            assert await said(bench, "git -C lib show @:a 2>&- || ls") == "hi" * there


async def test_a_submodule_is_judged_by_where_its_files_lie(root, tmp_path):
    as_user(tmp_path, "git init -q lib; cd lib; echo hunter2 >data; echo hi >a; git add .")
    as_user(tmp_path, "cd lib; git commit -qm a; cd ../work; git init -q")
    as_user(root, "git -c protocol.file.allow=always submodule -q add ../lib vendor/lib")
    as_user(root, "git -C vendor/lib worktree add -q ../../../side")
    async with Workbench(Shell(root, private=["/vendor/lib/data"])) as bench:
        seen = await said(bench, "find .git -name '*.pack' | wc -l; cd vendor/lib; git show")
    assert seen.startswith("2\n") and "+hi" in seen and "hunter2" not in seen


async def test_a_pattern_lets_the_keys_of_a_test_through(root):
    key = r"printf -- '-----BEGIN PRIVATE KEY-----\n%s\n'"
    as_user(root, f"mkdir tests; {key} dummy >tests/a.pem; {key} hunter2 >b.example")
    as_user(root, "git init -q; git add .; git commit -qm a")
    async with Workbench(Shell(root, private=[*PRIVATE, "!tests/*.pem"])) as bench:
        seen = await said(bench, "cat tests/a.pem b.example; git show")
    assert seen.count("dummy") == 2 and "hunter2" not in seen


async def test_a_users_changes_never_replace_a_private_file_that_they_could_not_see(root):
    as_user(root, "echo hunter2 >.env")
    workspace = Workspace(root, per="session", home=root.parent / "homes")
    async with Workbench(Shell(workspace)) as bench:
        await bench.bash(command="echo a >.env; echo b >new.env")
        own = await workspace.of(bench.agent.session("one"))
    assert await own.changes() == {"new.env": b"b\n"}


@pytest.mark.parametrize("tracked", ["git add .env", ":"])
@pytest.mark.parametrize("early", [False, True])
async def test_a_public_file_that_equals_a_private_one_has_its_edits(root, tracked, early):
    past = f"echo A= >sample; cp sample .env; git add sample; {tracked}; git commit -qm a"
    as_user(root, f"git init -q; {past}; git rm -q --cached --ignore-unmatch .env")
    as_user(root, "echo B= >>sample" if early else ":")
    async with Workbench(Shell(root)) as bench:
        assert early or await said(bench, "git show HEAD:sample") == "A="
        assert "+C=" in await said(bench, "echo C= >>sample; git diff")


@pytest.mark.parametrize("then", [":", "git commit -qam b"])
async def test_a_committed_file_that_is_moved_to_a_private_name_is_withheld(root, then):
    past = "echo hunter2 >settings; echo hi >a; git add .; git commit -qm a; mv settings prod.env"
    as_user(root, f"git init -q; {past}; {then}")
    async with Workbench(Shell(root)) as bench:
        seen = await said(bench, f"git log -p; git diff; ({EVERYTHING}) | tr -d '\\0'")
    assert "+hi" in seen and "hunter2" not in seen
