import shutil
import subprocess
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.workbench import Workbench
from treadle import ConfigError
from treadle.plugins import Shell
from treadle.plugins.shell.allow import AllowRules


class Idle:
    def __init__(self, sandboxed=False):
        self.sandboxed = sandboxed

    async def run(self, command, write):
        return 0


async def asks(command, *, sandboxed=False, **options):
    shell = Shell(".", executor=Idle(sandboxed), allow=["git status", "ls *"], **options)
    async with Workbench(shell) as bench:
        job = {"action": "start", "name": "a", "command": command, "wait": 0}
        now = await bench.agent.call("bash", {"command": command}, session="a")
        later = await bench.agent.call("background_bash", job, session="b")
    assert now.status == later.status
    return now.status == "waiting"


@pytest.mark.parametrize(
    "command",
    [
        "git status",
        " git\t'status' \n",
        "ls",
        "ls -l *.py ~ 'a; $(b)' \"é\"",
        "git status && ls 2>&1 | ls 2>/dev/null; ls >/dev/null\nls",
        "ls &&\n\nls |\nls if;",
    ],
)
async def test_a_command_that_rules_wholly_cover_goes_unasked(command):
    assert not await asks(command)


@pytest.mark.parametrize(
    "command",
    [
        *(f"git status{joint}other" for joint in (";", "&&", "||", "|", "|&", "&", "\n", "\r")),
        *("git status --short", "git statusx", "git", "git stat*", "lsof", "./ls", "'git status'"),
        *("ls $(other)", "ls `other`", 'ls "$(other)"', "ls <(other)", "ls $X", "ls ${X@P}"),
        *("ls >file", "ls >/dev/null2", "ls 2>&1x", "ls >/dev/null/../x", "ls <<EOF", "ls &"),
        *("ls ;; ls", "ls |&&>/dev/null", "; ls", "ls &&", "ls; >/dev/null"),
        *("X=1 ls", "(ls)", "{ ls; }", "ls() { other; }", "ls {a,b}", "ls 'a", ";"),
        *("ls \\'; other; \\'", "ls #'\nother\n#'", "ls $'\\''; other #'", 'ls "\\"" ; other "'),
    ],
)
async def test_anything_more_is_asked_for(command):
    assert await asks(command)


async def test_in_a_sandbox_only_approval_asks():
    assert not await asks("other", sandboxed=True)
    assert await asks("other", sandboxed=True, approval=True)
    assert not await asks("git status", sandboxed=True, approval=True)


async def test_an_approved_command_runs_and_its_job_is_watched_unasked(tmp_path):
    async with Workbench(Shell(tmp_path, sandbox=False)) as bench:
        job = {"action": "start", "name": "a", "command": "touch ran", "wait": 30}
        asked = await bench.agent.call("background_bash", job, session="one")
        assert not (tmp_path / "ran").exists()
        await bench.agent.session("one").approve(asked.pending[0].id)
        assert (tmp_path / "ran").exists()
        assert "Exit code 0" in (await bench.background_bash(action="logs", name="a")).text


@pytest.mark.parametrize(
    "rule", ["", "a; b", "git*", "a * b", "X=1 *", "printf *", "eval *", "if *", "time *", 3]
)
def test_a_rule_that_would_not_mean_what_it_says_is_refused(rule):
    with pytest.raises(ConfigError, match="allow rule"):
        Shell(".", executor=Idle(), allow=[rule])


PIECES = [
    *("one a", "one a", "any", "any", "any ", "one", "a", "other", " ", " ", "\t", "\n", "\r", "é"),
    *(";", "&&", "||", "|", "&", "'", '"', "''", "'; other'", "\\", "$", "`", "(", ")", "{", "}"),
    *("#", "!", "*", "?", "~", "=", "-", "%", "^", "[", "]", "<", ">", "1", "2", ","),
    *("2>&1", " 2>&1", ">/dev/null", " >/dev/null", " 2> /dev/null"),
]
RULES = AllowRules(["one a", "any *"])
BASH = shutil.which("bash")


def overstep(script, folder):
    """What real bash does with a script beyond the rules. No program is on its PATH."""
    spies = """
        any() { :; }
        one() { [[ $# == 1 && $1 == a ]] || echo "one $*" >>trace; }
        command_not_found_handle() { echo "$*" >>trace; }
        eval "$1"; wait
    """
    bash = [BASH, "-c", spies, "bash", script]
    nowhere = {"PATH": str(folder), "HOME": str(folder)}
    subprocess.run(bash, cwd=folder, env=nowhere, stdin=subprocess.DEVNULL, capture_output=True)
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_the_spies_notice_an_overstep(tmp_path):
    seen = overstep("other; one b; any >file", tmp_path)
    assert seen == {"trace": "other\none b\n", "file": ""}


@settings(max_examples=300)
@given(st.sampled_from(["one a", "any "]), st.lists(st.sampled_from(PIECES), max_size=60))
def test_bash_runs_nothing_else_for_a_covered_script(tmp_path_factory, script, pieces):
    for piece, following in pairwise(pieces):
        for more in (piece + following, piece):
            if RULES.cover(script + more):
                script += more
                break
    assert not overstep(script, tmp_path_factory.mktemp("bash"))
