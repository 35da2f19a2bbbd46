import asyncio
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from filelock import lock_descriptor
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stores import kinds, notes, values
from treadle import delete_session
from treadle.errors import StoreError
from treadle.sessions.stores import files, listing, logfile, open_store
from treadle.types.events import CallStarted, InputQueued, SessionStarted, TurnEnded
from treadle.types.messages import Message

pytestmark = kinds("jsonl")

APPENDS = [["a"], ["é🧵\0\\", {"more": True}, [-1.5e-30, None, False]], [None]]
EVERYTHING = [value for append in APPENDS for value in append]


@pytest.fixture
async def path(store, where):
    for append in APPENDS:
        await store.append("s", notes(*append), after=len(await store.read("s")))
    return Path(where, "s.jsonl")


async def test_the_file_is_a_header_and_then_an_event_a_line(path):
    header, *events = map(json.loads, path.read_bytes().splitlines())
    assert header == {"treadle": 2, "session": "s"}
    assert [event.get("data") for event in events] == EVERYTHING


@pytest.mark.parametrize("filler", [b"", b"\0" * 40], ids=["cut", "zeros"])
async def test_a_cut_at_any_byte_loses_only_the_append_that_it_falls_in(store, path, filler):
    whole = path.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for size in range(len(whole) + 1):
        path.write_bytes(torn := whole[:size] + filler)
        kept = EVERYTHING[: max(n for n in (0, 1, 4, 5) if not n or ends[n] <= size)]
        assert values(await store.read("s")) == kept, size
        assert [info.seq for info in await store.sessions()] == [len(kept)] * bool(kept)
        assert path.read_bytes() == torn
        await store.append("s", notes("next"), after=len(kept))
        assert values(await store.read("s")) == [*kept, "next"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b" \n\n\t\n"),
        lambda data: data.rstrip(),
        lambda data: b"\xef\xbb\xbf\r\n" + data.replace(b"\n", b"\r\n") + b"  ",
        lambda data: "".join(f"{json.dumps(json.loads(x))}\n" for x in data.splitlines()).encode(),
    ],
    ids=["bom", "crlf", "blanks", "no last newline", "all of them", "reformatted"],
)
async def test_a_file_that_an_editor_saved_again_still_opens(store, path, resave):
    events, index = await store.read("s"), await store.sessions()
    path.write_bytes(resave(path.read_bytes()))
    assert (await store.read("s"), await store.sessions()) == (events, index)
    await store.append("s", notes("next"), after=5)
    assert values(await store.read("s")) == [*EVERYTHING, "next"]


@pytest.mark.parametrize(
    ("line", "text", "named"),
    [
        (1, b"id,name\n", 1),
        (1, b"", 1),
        (3, b'{"type":"PluginEv\n', 3),
        (3, b'{"type":"PluginEvent","name":"\xff"}\n', 3),
        (2, b"", 2),
        (4, b"", 4),
        (6, b'{"type":"Plugin\n', 6),
        (6, b'{"type":"Unheard of"}', 6),
        (6, b'"a note that someone typed', 6),
        (6, b"1042", 6),
        (6, b'{"type":"CancelAsked","seq":5,"ID":"a","at":1}\n', 6),
        (6, b'{"type":"CancelAsked","seq":5,"id":"a"}\n', 6),
        (6, b'{"type":"CancelAsked","id":"a","at":1}\n', 6),
        (6, b'{"type":"CancelAsked","seq":5,}', 6),
        (6, b'{"type":"CancelAsked","seq":5}{"type":"CancelAsked","seq":6}', 6),
    ],
)
async def test_damage_is_reported_with_its_line_and_left_as_it_is(store, path, line, text, named):
    lines = path.read_bytes().splitlines(keepends=True)
    lines[line - 1] = text
    path.write_bytes(damaged := b"".join(lines))
    for call in (store.read("s"), store.append("s", notes("next"), after=0)):
        with pytest.raises(StoreError, match=rf"s\.jsonl, line {named}: "):
            await call
    assert path.read_bytes() == damaged


async def test_a_changed_file_is_read_or_reported_and_never_made_worse(store, path):
    whole = path.read_bytes()

    async def check(data):
        path.write_bytes(data)
        await store.sessions()
        try:
            events = await store.read("s")
        except StoreError as error:
            assert "s.jsonl" in str(error)
            return
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        await store.append("s", notes("next"), after=len(events))
        assert values(await store.read("s")) == [*values(events), "next"]

    @settings(max_examples=200)
    @given(st.integers(0, len(whole)), st.integers(0, 150), st.binary(max_size=4))
    def splice(at, dropped, added):
        asyncio.run(check(whole[:at] + added + whole[at + dropped :]))

    await asyncio.to_thread(splice)


async def test_a_newer_format_is_refused_untouched(store, path):
    path.write_bytes(newer := path.read_bytes().replace(b'"treadle":2', b'"treadle":99') + b"{")
    for call in (store.read("s"), store.append("s", notes("next"), after=5)):
        with pytest.raises(StoreError, match=r"format 99.*Upgrade"):
            await call
    assert path.read_bytes() == newer


async def test_another_program_s_file_is_named_and_never_written_over(store, path, caplog):
    for text in ('{"tool": "refund"}', "no newline", '{"t'.encode("utf-16").decode("latin-1")):
        (foreign := path.with_name("audit.jsonl")).write_text(text)
        with pytest.raises(StoreError, match=r"audit\.jsonl, line 1"):
            await store.append("audit", notes(1), after=0)
        assert foreign.read_text() == text
    assert [info.id for info in await store.sessions()] == ["s"]
    assert "audit.jsonl" in caplog.text


async def test_a_copied_file_is_a_session_of_its_new_name(store, path, caplog):
    shutil.copy(path, path.with_name("copy.jsonl"))
    shutil.copy(path, path.with_name("s (2).jsonl"))
    assert sorted(info.id for info in await store.sessions()) == ["copy", "s"]
    assert await store.read("copy") == await store.read("s")
    assert "s (2).jsonl" in caplog.text


async def test_listing_decodes_only_a_few_events_of_each_file(store, where, monkeypatch):
    turn = [InputQueued(Message("user", "Hi")), *notes(*range(20)), TurnEnded("completed")]
    await store.append("s", [SessionStarted("desk"), *turn * 20, *notes(*range(200))], after=0)
    decoded, decode = [], logfile.decode
    monkeypatch.setattr(logfile, "decode", lambda line: decoded.append(line) or decode(line))
    (info,) = await open_store(where).sessions()
    assert (info.title, info.seq) == ("Hi", 641)
    assert len(decoded) < 10


async def test_only_durable_appends_and_closing_flush(store, path, monkeypatch):
    flushed = []
    monkeypatch.setattr(files, "sync", lambda fd: flushed.append(os.fstat(fd).st_size))
    await store.append("s", notes("later"), after=5)
    assert not flushed
    await store.append("s", notes("now"), after=6, durable=True)
    assert flushed == [path.stat().st_size]
    await store.append("s", notes("at the end"), after=7)
    await store.aclose()
    assert flushed[1:] == [path.stat().st_size]


async def test_a_file_that_stays_locked_is_a_bounded_wait(store, path, monkeypatch):
    monkeypatch.setattr(files, "LOCK_SECONDS", 0.05)
    with path.open("rb") as file:
        lock_descriptor(file.fileno())
        with pytest.raises(StoreError, match=r"s\.jsonl: another process has kept it locked"):
            await store.append("s", notes("next"), after=5)
        assert await store.append("free", notes(1), after=0)


async def family(store):
    await store.append("p", [SessionStarted("desk"), CallStarted("c", "clerk", {})], after=0)
    await store.append("sub-c", [SessionStarted("clerk", parent="p")], after=0)


async def test_deleting_a_session_looks_at_no_other(store, path, monkeypatch):
    await family(store)
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        await delete_session(store, "p")
    assert [file.name for file in path.parent.glob("*.jsonl")] == ["s.jsonl"]


async def test_a_damaged_session_is_deleted_with_its_children(store, where):
    await family(store)
    Path(where, "p.jsonl").write_text("damaged\n")
    await delete_session(store, "p")
    assert not list(Path(where).glob("*.jsonl"))


async def test_the_call_that_leads_to_a_child_is_flushed_before_it(store, where, monkeypatch):
    flushed = []
    monkeypatch.setattr(files, "sync", lambda fd: flushed.append(os.fstat(fd).st_ino))
    await family(store)
    assert flushed[-1] == Path(where, "p.jsonl").stat().st_ino


async def test_a_listing_remembers_a_bounded_number_of_rows(store, where, monkeypatch):
    monkeypatch.setattr(listing, "MAX_REMEMBERED", 3)
    for n in range(5):
        await store.append(f"s{n}", notes(n), after=0)
    Path(where, "folder.jsonl").mkdir()
    first, opened = await store.sessions(), []
    monkeypatch.setattr(listing, "reading", lambda p: opened.append(p) or logfile.reading(p))
    assert (len(first), await store.sessions(), len(opened)) == (5, first, 2)


async def test_a_holder_replaces_what_a_sender_s_crash_left(store, path):
    claim = await store.claim("s")
    await store.append("s", notes("x"), after=5, claim=claim)
    with path.open("ab") as file:
        file.write(b'{"type":"Inp')
    await store.append("s", notes("y"), after=6, claim=claim)
    assert values(await store.read("s")) == [*EVERYTHING, "x", "y"]


async def test_the_passing_denials_of_windows_are_waited_out(store, path, monkeypatch):
    def denied_at_first(call):
        tries = itertools.count()

        def flaky(*arguments, **options):
            if next(tries) % 2 == 0:
                raise PermissionError(13, "Access is denied")
            return call(*arguments, **options)

        return flaky

    with monkeypatch.context() as patch:
        patch.setattr(files, "WINDOWS", True)
        patch.setattr(os, "open", denied_at_first(os.open))
        patch.setattr(os, "unlink", denied_at_first(os.unlink))
        await delete_session(store, "s")
        assert await store.claim("s")
    assert not path.exists()
