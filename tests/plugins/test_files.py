import asyncio
import os
import sys
import threading
from contextlib import suppress

import pytest

from tests.support.workbench import Workbench
from treadle import Agent, ConfigError, Image, Principal, ScriptedModel
from treadle.plugins import Files
from treadle.plugins.kit import PRIVATE


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work-private").mkdir()
    (tmp_path / "work-private/key").write_text("hunter2")
    return tmp_path / "work"


@pytest.fixture(params=[True, False], ids=["by handle", "by path, as on Windows"])
def bench(root, request, monkeypatch):
    if not request.param:
        monkeypatch.setattr("treadle.plugins.workspace.entries._BY_HANDLE", False)
    return Workbench(Files(root))


def fill(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def every_use(bench, path):
    return asyncio.gather(
        bench.read_file(path=path),
        bench.write_file(path=path, content="lost"),
        bench.edit_file(path=path, old_text="hunter", new_text="lost"),
        bench.list_files(path=path),
        bench.search_files(pattern="hunter", path=path),
    )


async def test_a_file_is_written_with_its_folders_and_read_in_pages(bench, root):
    await bench.write_file(path="a/b/c.txt", content="one\ntwo\x0c\u2028é\nthree\n")
    assert (await bench.read_file(path=str(root / "a/b/c.txt"), offset=3)).text == "3\tthree"
    page = await bench.read_file(path="a/b/c.txt", offset=2, limit=1)
    assert page.text == "2\ttwo\x0c\u2028é\n[3 lines in all. Go on with offset=3.]"
    assert "lines 1 to 3" in (await bench.read_file(path="a/b/c.txt", offset=4)).text


async def test_a_page_is_never_clipped_in_the_middle(bench, root):
    fill(root, {"a": f"{'x' * 99}\n" * 1000, "b": f"{'x' * 3000}\n" * 2, "c": "x" * 10**6})
    text = (await bench.read_file(path="a")).text
    assert text.endswith(f"offset={text.count(chr(10)) + 1}.]") and "left out" not in text
    assert "[1,000 more characters]" in (await bench.read_file(path="b")).text
    assert "more" not in (await bench.read_file(path="b", offset=2, limit=1)).text
    assert "left out" not in (await bench.read_file(path="c", limit=1)).text


@pytest.mark.parametrize(
    "path", ["../work-private/key", "{private}/key", "file", "folder/key", "dangling", "~/key"]
)
async def test_no_path_leads_out_of_the_workspace(bench, root, path):
    private = root.with_name("work-private")
    (root / "file").symlink_to(private / "key")
    (root / "folder").symlink_to(private)
    (root / "dangling").symlink_to(private / "new")
    for call in await every_use(bench, path.format(private=private)):
        assert call.is_error and "outside the workspace" in call.text
    assert (await bench.search_files(pattern="hunter")).text == "No matches."
    assert [(path.name, path.read_text()) for path in private.iterdir()] == [("key", "hunter2")]


async def test_a_link_within_the_workspace_is_followed_and_kept(bench, root):
    fill(root, {"real": "old"})
    (root / "link").symlink_to("real")
    await bench.edit_file(path="link", old_text="old", new_text="new")
    assert (root / "link").is_symlink() and (root / "real").read_text() == "new"


async def test_a_link_swapped_in_after_the_check_is_not_followed(root):
    private, bench, over = root.with_name("work-private"), Workbench(Files(root)), threading.Event()
    fill(root, {"folder/key": "hunter"})
    (root / "link").symlink_to(private)

    def swap():
        while not over.is_set():
            for name in ("folder", "link"):
                with suppress(OSError):
                    os.rename(root / name, root / "x")
                    os.rename(root / "x", root / name)

    thread = threading.Thread(target=swap)
    thread.start()
    try:
        for _ in range(200):
            assert "hunter2" not in (await bench.read_file(path="x/key")).text
            await bench.edit_file(path="x/key", old_text="2", new_text="3")
    finally:
        over.set()
        thread.join()
    assert (private / "key").read_text() == "hunter2"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("fifo", "pipe"),
        ("binary", "binary"),
        ("folder", "Is a directory"),
        ("loop", "symbolic links"),
        ("missing", "No such file"),
        ("binary/below", "Not a directory"),
        ("a\0b", "not a valid path"),
        ("x" * 300, "too long"),
    ],
)
async def test_what_is_no_text_file_gets_a_clear_result(bench, root, name, said):
    os.mkfifo(root / "fifo")
    (root / "binary").write_bytes(b"\x7fELF\0\0")
    (root / "folder").mkdir()
    (root / "loop").symlink_to("loop")
    with open(root / "huge", "wb") as file:
        file.truncate(10**9)
    read = await bench.read_file(path=name)
    edit = await bench.edit_file(path=name, old_text="a", new_text="b")
    assert read.is_error and said in read.text and edit.text == read.text
    assert (await bench.search_files(pattern="ELF")).text.endswith("the path): huge]")
    assert "binary" in (await bench.read_file(path="huge")).text
    assert "too large" in (await bench.edit_file(path="huge", old_text="a", new_text="b")).text
    assert "pipe" in (await bench.write_file(path="fifo", content="a")).text


async def test_an_image_is_shown(bench, root):
    (root / "a.PNG").write_bytes(b"\x89PNG\r\n\x1a\n\0")
    assert isinstance((await bench.read_file(path="a.PNG")).content[0], Image)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\nb\nc\nd", b"a\nB\nB\nC\nd"),
        (b"\xef\xbb\xbfa\r\nb\r\nc\r\n", b"\xef\xbb\xbfa\r\nB\r\nB\r\nC\r\n"),
        (b"a\r\nb\r\nc\nd\ne\r\nf\n\n", b"a\r\nB\nB\nC\nd\ne\r\nf\n\n"),
        (b"caf\xe9\rx\nb\nc\n", b"caf\xe9\rx\nB\nB\nC\n"),
    ],
)
async def test_an_edit_keeps_line_ends_and_all_other_bytes(bench, root, before, after):
    (root / "a").write_bytes(before)
    await bench.edit_file(path="a", old_text="b\nc", new_text="B\nB\nC")
    assert (root / "a").read_bytes() == after


async def test_a_rewrite_keeps_line_ends_the_mark_and_permissions(root):
    fill(root, {"a": "\ufeffone\r\ntwo\r\n"})
    (root / "a").chmod(0o750)
    bench = Workbench(Files(root))
    assert (await bench.read_file(path="a")).text == "1\tone\n2\ttwo"
    assert (await bench.search_files(pattern="^one$")).text == "a:1:one"
    await bench.write_file(path="a", content="three\nfour\n")
    assert (root / "a").read_bytes() == b"\xef\xbb\xbfthree\r\nfour\r\n"
    assert (root / "a").stat().st_mode & 0o777 == 0o750


async def test_an_edit_must_name_one_place_or_all(bench, root):
    fill(root, {"a": "x\naaa\nx\n"})
    for old, said in [
        ("x", "lines 1 and 3"),
        ("aa", "more than once"),
        ("y", "not in"),
        ("", "emp"),
    ]:
        assert said in (await bench.edit_file(path="a", old_text=old, new_text="z")).text
    await bench.edit_file(path="a", old_text="x", new_text=r"\1", replace_all=True)
    assert (root / "a").read_text() == "\\1\naaa\n\\1\n"


async def test_a_failed_write_leaves_the_file_as_it_was(bench, root, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    fill(root, {"a": "old"})
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in (await bench.write_file(path="a", content="new")).text
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("a", "old")]


async def test_edits_from_many_sessions_at_once_are_all_kept(bench, root):
    fill(root, {"a": "".join(f"<{n}>" for n in range(20))})
    others = [Workbench(agent=bench.agent, session=str(n)) for n in range(20)]
    await asyncio.gather(
        *(b.edit_file(path="a", old_text=f"<{n}>", new_text=".") for n, b in enumerate(others))
    )
    assert (root / "a").read_text() == "." * 20


async def test_what_the_host_would_run_and_read_only_files_are_not_changed(root, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(root / ".venv"))
    fill(root, {"locked": "old"})
    (root / "locked").chmod(0o444)
    bench = Workbench(Files(root))
    for path in (".git/hooks/pre-commit", "sub/.GIT/config", ".venv/lib/x.pth", "locked", "a/"):
        assert (await bench.write_file(path=path, content="new")).is_error
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("locked", "old")]


async def test_finding_and_searching_leave_out_what_git_ignores(bench, root):
    names = [".git/a", "a.log", "build/a.py", "src/a.py", "src/b.log", "src/keep.log", "src/c.txt"]
    fill(root, dict.fromkeys(names, "one\nNeedle needle\n\nneedle"))
    fill(root, {".gitignore": "\ufeff*.log\r\n/build/\r\n", "src/.gitignore": "!keep.log"})

    async def found(**arguments):
        return [line.split()[0] for line in (await bench.list_files(**arguments)).text.split("\n")]

    assert await found() == [".git/", ".gitignore", "a.log", "build/", "src/"]
    assert await found(glob="*.{py,log}") == ["src/a.py", "src/keep.log"]
    assert await found(path="src", glob="*.log") == ["src/keep.log"]
    assert await found(path="build", glob="**/*.py") == ["build/a.py"]
    call = await bench.search_files(pattern="NEEDLE", glob="src/*.py", ignore_case=True)
    assert call.text == "src/a.py:2:Needle needle\nsrc/a.py:4:needle"
    assert (await bench.search_files(pattern="^$", path="a.log")).text == "a.log:3:"


async def test_a_search_is_bounded_whatever_its_pattern(bench, root):
    fill(root, {"a" * 200: "a" * 5000 + "!", "many": "x\n" * 9999, ".gitignore": "*a" * 30 + "b"})
    (root / os.fsdecode(b"\xff")).touch()
    assert (await bench.search_files(pattern="(a+)+$", glob="aa*")).text == "No matches."
    assert "[There are more." in (await bench.search_files(pattern="x")).text
    assert "not valid: missing )" in (await bench.search_files(pattern="f(")).text
    assert "not valid" in (await bench.list_files(glob="a\\")).text
    assert (await bench.list_files(glob="*")).text.count("\n") == 3


async def test_approval_and_scopes_tell_reading_from_changing(root):
    agent = Workbench(Files(root, approval=True)).agent
    asked = await agent.call("write_file", {"path": "a", "content": "new"}, session="a")
    assert asked.status == "waiting" and not (root / "a").exists()
    await agent.session("a").approve(asked.pending[0].id)
    assert (await agent.call("read_file", {"path": "a"}, session="a")).calls[0].text == "1\tnew"
    readers = await agent.available_tools(Principal("ann", scopes=["tools:read"]))
    offered = await Workbench(Files(root, read_only=True)).agent.available_tools()
    for tools in (readers, offered):
        names = {tool.name for tool in tools}
        assert "search_files" in names and not names & {"write_file", "edit_file"}


def test_the_workspace_must_exist(root):
    with pytest.raises(ConfigError, match="no folder"):
        Files(root / "missing")


async def test_any_part_of_a_large_file_is_read_and_searched(root):
    bench = Workbench(Files(root))
    with open(root / "app.log", "wb") as file:
        file.write(b"x" * 3_000_000 + b"\n")
        file.writelines(b"line %d %s\r\n" % (number, b"." * 90) for number in range(2, 250_001))
        file.write(b"the end")
    first = (await bench.read_file(path="app.log", limit=2)).text.splitlines()
    assert first[0].endswith("x [The line is over 1 MB.]") and first[1].startswith("2\tline 2 .")
    assert first[2].endswith("bytes in all. Go on with offset=3.]")
    last = (await bench.read_file(path="app.log", offset=250_000)).text
    assert last == f"250000\tline 250000 {'.' * 90}\n250001\tthe end"
    assert "lines 1 to 250001" in (await bench.read_file(path="app.log", offset=10**9)).text
    found = (await bench.search_files(pattern=r"line \d*0000 |end$", path="app.log")).text
    numbers = [int(line.split(":")[1]) for line in found.splitlines()]
    assert numbers == [*range(10_000, 250_001, 10_000), 250_001]


SECRETS = {
    ".env": "KEY=hunter2",
    "api/.ENV.production": "KEY=hunter2",
    ".aws/credentials": "hunter2",
    "deploy": "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2",
    "project-1f.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\nhunter2"}',
}


@pytest.mark.parametrize("name", [*SECRETS, "notes.txt"])
async def test_secrets_are_neither_shown_nor_overwritten(bench, root, name):
    fill(root, SECRETS | {".env.example": "KEY=hunter3"})
    (root / "notes.txt").symlink_to(".env")
    read, written, edited, _, searched = await every_use(bench, name)
    assert all("private" in call.text for call in (read, written, edited, searched))
    assert "hunter2" in (root / name).read_text()
    found = (await bench.search_files(pattern="hunter")).text
    assert "hunter3" in found and "hunter2" not in found


async def test_with_approval_a_secret_is_read_once_a_person_agrees(root):
    fill(root, {".env": "KEY=hunter2", "a.txt": "plain"})
    (root / "notes.txt").symlink_to(".env")
    bench = Workbench(Files(root, approval=True))
    assert (await bench.read_file(path="a.txt")).text == "1\tplain"
    assert "private" in (await bench.read_file(path="notes.txt")).text
    (asked,) = (await bench.agent.call("read_file", {"path": ".env"}, session="two")).pending
    assert "hunter2" in (await bench.agent.session("two").approve(asked.id)).calls[0].text


async def test_a_new_secret_can_be_written_and_the_guard_turned_off(root):
    assert not (await Workbench(Files(root)).write_file(path=".env", content="A=1")).is_error
    assert (await Workbench(Files(root, private=[])).read_file(path=".env")).text == "1\tA=1"


@pytest.mark.parametrize("store", ["data/desk.db", "data/sessions/"])
async def test_a_store_in_the_workspace_is_out_of_reach(root, store):
    async with Agent(ScriptedModel("Noted."), plugins=[Files(root)], store=f"{root}/{store}") as it:
        await it.run("My PIN is hunter2.", session="ann", principal=Principal("ann"))
        bench = Workbench(agent=it)
        for file in [path for path in root.rglob("*") if path.is_file()] or [None]:
            assert all("store of sessions" in it.text for it in await every_use(bench, str(file)))
        assert (await bench.search_files(pattern="hunter")).text == "No matches."
        assert (await bench.list_files(glob="*")).text == "No files."


async def test_a_file_in_another_encoding_is_not_garbled(bench, root):
    (root / "menu.txt").write_bytes("café: 2\n".encode("latin-1"))
    shown = (await bench.read_file(path="menu.txt")).text.removeprefix("1\t")
    assert "not UTF-8" in (await bench.write_file(path="menu.txt", content=shown)).text
    assert "not UTF-8" in (await bench.edit_file(path="menu.txt", old_text="2", new_text="£2")).text
    await bench.edit_file(path="menu.txt", old_text="2", new_text="3")
    assert (root / "menu.txt").read_text("latin-1") == "café: 3\n"


@pytest.mark.parametrize("pattern", ["vault", "vault/", "vault/**", "./vault", "/Vault", "*.txt"])
async def test_a_private_pattern_means_what_it_would_in_a_gitignore(root, pattern):
    fill(root, {"vault/2026/a.txt": "hunter2", "open.md": "hunter3"})
    bench = Workbench(Files(root, private=[*PRIVATE, pattern]))
    assert "private" in (await bench.read_file(path="vault/2026/a.txt")).text
    found = (await bench.search_files(pattern="hunter")).text
    assert "hunter3" in found and "hunter2" not in found


@pytest.mark.parametrize("patterns", [".env", [""], [3], ["a\\"], None])
def test_bad_private_patterns_are_refused(root, patterns):
    with pytest.raises(ConfigError, match="takes a list"):
        Files(root, private=patterns)


async def test_a_virtual_environment_named_like_a_secret_is_none(root):
    fill(root, {".env/pyvenv.cfg": "home", ".env/a.pem": "hunter2", "a\nb/.env": "hunter2"})
    found = (await Workbench(Files(root)).search_files(pattern="^h")).text
    assert "home" in found and "hunter2" not in found


async def test_guards_hold_for_names_that_macos_or_windows_takes_for_the_same(root, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(root / ".venv"))
    bench = Workbench(Files(root))
    for path in (".VENV/Lib/x.pth", ".git. /config"):
        assert "cannot be changed" in (await bench.write_file(path=path, content="new")).text


async def test_what_the_program_could_import_is_written_only_with_approval(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "app")
    bench = Workbench(Files(root))
    for path in ("app/brotli.py", "app/re2/__init__.py"):
        assert "imports from there" in (await bench.write_file(path=path, content="")).text
    assert not list(root.iterdir())
    for path in ("app/notes.md", "other.py"):
        assert not (await bench.write_file(path=path, content="")).is_error
    asking = Workbench(Files(root, approval=True), approver=lambda request: True)
    assert not (await asking.write_file(path="app/new.py", content="")).is_error


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("{src,lib}/**/*.{ts, tsx}", ["lib/a.ts", "src/b/c.tsx"]),
        ("!*.{ts,tsx}", ["src/d.md"]),
        ("!src/", ["lib/a.ts", "test/e.ts"]),
    ],
)
async def test_a_glob_may_have_several_choices_or_leave_files_out(bench, root, glob, found):
    fill(root, dict.fromkeys(["lib/a.ts", "src/b/c.tsx", "src/d.md", "test/e.ts"], ""))
    listed = (await bench.list_files(glob=glob)).text
    assert [line.split()[0] for line in listed.splitlines()] == found
    assert "not valid" in (await bench.list_files(glob="{a,b}" * 100)).text


async def test_a_match_far_along_a_line_is_shown(bench, root):
    fill(root, {"app.min.js": f"{'é' * 5000}needle{'x' * 5000}"})
    found = (await bench.search_files(pattern="needle")).text
    assert found.startswith("app.min.js:1:[4,900 characters] é") and "éneedlex" in found


async def test_a_search_names_what_it_could_not_read(root, monkeypatch):
    def listdir(folder, real=os.listdir):
        if "locked" in (names := real(folder)):
            raise PermissionError
        return names

    fill(root, {"closed/locked": "needle"})
    (root / "a.txt").write_text("needle", "utf-16")
    monkeypatch.setattr(os, "listdir", listdir)
    found = (await Workbench(Files(root)).search_files(pattern="needle")).text
    assert "UTF-16: a.txt" in found and "unreadable: closed/" in found


@pytest.mark.parametrize(
    ("saved", "typed"),
    [
        ("Scan 3.05\u202fPM/a\u00a0b.txt", "Scan 3.05 PM/a b.txt"),
        ("Re\u0301sume\u0301/l\u2019e\u0301te\u0301.md", "R\u00e9sum\u00e9/l'\u00e9t\u00e9.md"),
        ("\ud55c.txt", "\u1112\u1161\u11ab.txt"),
    ],
)
async def test_a_name_that_only_looks_the_same_is_found_and_gets_no_twin(bench, root, saved, typed):
    fill(root, {saved: "old"})
    assert (await bench.read_file(path=typed)).text == "1\told"
    await bench.write_file(path=typed, content="new")
    assert [it.read_text() for it in root.rglob("*") if it.is_file()] == ["new"]


async def test_of_names_that_look_the_same_only_an_exact_one_is_taken(bench, root):
    fill(root, {"a\u00a0b": "first", "a\u202fb": "second"})
    assert (await bench.read_file(path="a\u202fb")).text == "1\tsecond"
    assert "Several names" in (await bench.write_file(path="a b", content="third")).text
