"""A sandboxed command leaves the user's folder as it would have left it with no sandbox."""

import asyncio
import random
import tempfile

import pytest

from tests.support.waiting import until
from tests.support.workbench import Workbench, as_user
from treadle.plugins import Files, Shell

pytestmark = pytest.mark.needs("bwrap")

LISTING = r"find . -mindepth 1 -printf '%p %y %m %l\n' | sort; grep -r '' . | sort"
STEPS = [
    *("mkdir -p {a}", "mkdir -p {a}; echo {n} >{a}/x", "echo {n} >>{a}", "rm -rf {a}"),
    *("mv -T {a} {b}", "cp -rT {a} {b}", "rm -rf {a}; echo {n} >{a}", "chmod 755 {a}"),
    "rm -rf {a}; ln -s nothing/there {a}",
]


@pytest.mark.parametrize("watched", [True, False])
async def test_changes_from_both_sides_add_up(root, tmp_path, monkeypatch, watched):
    if not watched:
        monkeypatch.setattr("treadle.plugins.workspace.watch._LOCAL", ())
    (plain := tmp_path / "plain").mkdir()
    choose = random.Random(watched).choice
    paths = ["x", "y", "z", "x/x", "x/y", "y/x", "x/y/x"]
    async with Workbench(Shell(root)) as bench:
        for n in range(24):
            steps = [choose(STEPS).format(a=choose(paths), b=choose(paths), n=n) for _ in range(5)]
            script = f"set +e; exec 2>&-; {'; '.join(steps)}; {LISTING}; :"
            expected = as_user(plain, script)
            if n % 3:
                call = await bench.bash(command=script)
                assert call.text.partition("\n")[2] == expected.rstrip(), script
                assert as_user(root, f"{LISTING}; :") == expected, script
            else:
                as_user(root, script)


async def test_a_write_through_a_hard_link_comes_back_under_both_names(root):
    as_user(root, "mkdir d; echo old >d/a")
    await Workbench(Shell(root)).bash(command="ln d/a b; echo new >b")
    assert as_user(root, "cat d/a b") == "new\nnew\n"


async def test_the_users_edit_during_a_command_is_never_lost(root):
    async with Workbench(Shell(root)) as bench:
        script = "echo theirs >a; echo wrote; until [ -e go ]; do sleep 0.02; done"
        heard = []
        bench.agent.load(lambda host: host.on_stream(lambda _, event: heard.append(repr(event))))
        call = asyncio.create_task(bench.bash(command=script))
        await until(lambda: any("wrote" in it for it in heard))
        as_user(root, "echo mine >a; touch go")
        assert "changed from outside" in (await call).text
    assert (root / "a").read_text() == "mine\n"


async def test_a_job_and_the_file_tools_see_each_others_files(root):
    async with Workbench(Shell(root), Files(root)) as bench:
        script = "until cp in out; do sleep 0.02; done 2>&-; echo copied; sleep 60"
        await bench.background_bash(action="start", name="a", command=script, wait=0)
        await bench.write_file(path="in", content="hello")
        await bench.background_bash(action="logs", name="a", until="copied")
        assert (await bench.read_file(path="out")).text == "1\thello"


async def test_what_a_command_did_before_its_time_out_is_kept(root):
    call = await Workbench(Shell(root)).bash(command="touch a; sleep 60", timeout=2)
    assert call.outcome == "unknown" and (root / "a").exists()


async def test_cleaning_the_copy_costs_the_user_nothing_and_closing_removes_it(root, monkeypatch):
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        async with Workbench(Shell(root)) as bench:
            await bench.bash(command="echo kept >a")
            as_user(temporary, "rm */files/a")
            assert (await bench.bash(command="cat a")).text.endswith("kept")
        assert (root / "a").exists() and as_user(temporary, "ls") == ""


async def test_a_sparse_file_stays_sparse(root):
    await Workbench(Shell(root)).bash(command="echo a >a; truncate -s 50M a; cp a b; echo z >>b")
    assert [(root / name).stat().st_size for name in "ab"] == [50 << 20, (50 << 20) + 2]
    assert (root / "b").stat().st_blocks < 10_000 and (root / "b").read_bytes().endswith(b"\0z\n")
