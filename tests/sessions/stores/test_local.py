"""What the two stores on a local disk have in common."""

import asyncio
import os
import shutil
import signal
import stat

import pytest

from tests.support.stores import heard, kinds, notes, output, process, values
from treadle.errors import SessionBusy, StoreError
from treadle.sessions.stores import open_store

pytestmark = kinds("jsonl", "sqlite")


async def test_nothing_is_made_before_first_use_and_all_of_it_is_private(store, tmp_path):
    assert not list(tmp_path.iterdir())
    claim = await store.claim("s")
    await store.append("s", notes(1), after=0)
    await store.take("key", 1, 1)
    made = list(tmp_path.rglob("*"))
    assert len(made) > 4
    assert not [path for path in made if stat.S_IMODE(path.stat().st_mode) & 0o077]
    await store.release(claim)


async def test_claims_leave_no_files(store, tmp_path):
    claims = await asyncio.gather(*(store.claim(f"s{n}") for n in range(50)))
    (folder,) = tmp_path.rglob("*locks")
    assert len(os.listdir(folder)) == 50
    await asyncio.gather(*map(store.release, claims))
    assert not os.listdir(folder)


async def test_a_contended_claim_never_has_two_holders(where):
    holders, most = set(), 0

    async def contend(store):
        nonlocal most
        for _ in range(150):
            if claim := await store.claim("s"):
                holders.add(claim)
                await store.read("s")
                most = max(most, len(holders))
                holders.remove(claim)
                await store.release(claim)
        await store.aclose()

    await asyncio.gather(*(contend(open_store(where)) for _ in range(4)))
    assert most == 1


async def test_a_claim_is_free_once_its_process_dies_whatever_children_it_leaves(store, where):
    body = """
        import subprocess
        await store.claim("s")
        spawned = subprocess.Popen(["sleep", "60"], close_fds=False)
        if not (forked := os.fork()):
            print(spawned.pid, os.getpid())
        time.sleep(60)
    """
    with process(where, body) as child:
        orphans = [int(pid) for pid in heard(child).split()]
        try:
            child.send_signal(signal.SIGSTOP)
            assert await store.claim("s") is None  # A frozen writer is never taken over.
            child.kill()
            child.wait()
            assert await store.claim("s")
        finally:
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)


async def test_a_writer_whose_lock_file_was_removed_starts_nothing(store, other, tmp_path):
    first = await store.claim("s")
    shutil.rmtree(next(tmp_path.rglob("*locks")))
    assert await other.claim("s")
    with pytest.raises(SessionBusy):
        await store.append("s", notes("call"), after=0, claim=first, durable=True)
    await store.release(first)
    assert await store.claim("s") is None


async def test_a_write_that_the_disk_refuses_says_why_and_leaves_the_log_whole(store, where):
    body = """
        import resource, signal
        from treadle.errors import StoreError
        await store.append("s", notes("before"), after=0)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        try:
            await store.append("s", notes("small", "x" * 1_000_000), after=1, durable=True)
        except StoreError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        await store.append("s", notes("after"), after=1, durable=True)
    """
    with process(where, body) as child:
        message = output(child)
    assert where.rstrip("/") in message
    assert "disk has room" in message
    assert values(await store.read("s")) == ["before", "after"]


async def test_a_place_that_cannot_be_made_is_named(store, tmp_path):
    (tmp_path / "new").write_text("a file")
    for call in (store.claim("s"), store.append("s", notes(1), after=0), store.take("k", 1, 1)):
        with pytest.raises(StoreError, match=r"new/store.*Not a directory"):
            await call


async def test_a_relative_path_does_not_follow_the_working_folder(where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store(where.removeprefix(f"{tmp_path}/"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    await store.append("s", notes(1), after=0)
    assert values(await open_store(where).read("s")) == [1]
