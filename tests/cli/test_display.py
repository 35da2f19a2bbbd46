from io import StringIO

import pytest
from rich.console import Console

from treadle import (
    HandedOff,
    Message,
    Pending,
    Reasoning,
    Replied,
    Reply,
    Seeded,
    Text,
    TextDelta,
    TurnEnded,
)
from treadle.cli.display import Display


@pytest.fixture
def display():
    screen = Console(file=StringIO(), force_terminal=True, color_system=None, width=40, height=20)
    return Display(screen)


def reply(display, text):
    display.show(TextDelta(text, 0))
    display.show(TurnEnded("completed"))
    return display.console.file.getvalue()


def request(display, **arguments):
    facts = {"session": "s", "call_id": "c", "principal": None, "asked_at": 0, "expires_at": 1}
    display.request(Pending(id="r", tool="bash", arguments=arguments, **facts))
    return display.console.file.getvalue().splitlines()[1:]


@pytest.mark.parametrize(
    "text", ["<http://a/%1b[2J%c2%9b>", "&#x202e;a", "|a|\n|-|\n|<http://a/%1b>|", "# &#x202e;"]
)
def test_escapes_that_markdown_decodes_stay_text(display, text):
    shown = reply(display, text)
    assert "\\" in shown
    assert not set(shown) & set("\x1b\x9b\u202e")


def test_markdown_drops_nothing(display):
    text = f"[1]: http://source\n\n![a](http://picture)\n\n|a|b|\n|-|-|\n|{'x' * 99}|c|"
    shown = reply(display, text)
    assert ("http://source" in shown, "http://picture" in shown) == (True, True)
    assert shown.count("x") == 99


def test_blocks_that_wait_for_a_frame_keep_their_order(display):
    display.framed = True
    display.show(TextDelta("One\n\nTwo\n\nThr", 0))
    assert display.console.file.getvalue() == ""
    display.line("A note")
    assert display.console.file.getvalue() == "One\n\nTwo\n\nA note\n"


def test_a_request_shows_characters_that_cannot_be_seen(display):
    lines = request(display, a="r\u200bm\xa0\U000e0041\u3164", b="x\r\ny", c="x ", d="día 日")
    assert lines[:2] == [r"  a: r\u200bm\xa0\U000e0041\u3164", "  b:"]
    assert lines[2:] == [r"  │ x\r", "  │ y", '  c: "x "', "  d: día 日"]


def test_a_long_value_cannot_pass_for_another_argument(display):
    command = "ls" + " " * 27 + "  dry_run: true" + "." * 30
    label, *lines = request(display, command=command)
    assert label == "  command:"
    assert [line[:4] for line in lines] == ["  │ ", "  ↪ ", "  ↪ "]
    assert "".join(line[4:] for line in lines) == command


def test_a_request_that_scrolls_off_the_screen_says_so(display):
    assert "has 33 lines" in " ".join(request(display, command="rm -r x" + "\n" * 30 + "ls")[-2:])


@pytest.mark.parametrize("private", [False, True])
def test_reasoning_that_no_output_check_has_seen_is_not_shown(display, private):
    display.show(Replied(Reply((Reasoning("Unchecked."), Text("Checked."))), private=private))
    assert ("Unchecked." in reply(display, "")) != private


def test_a_handoff_and_seeded_history_are_shown():
    display = Display(Console(file=StringIO()), inputs=True)
    display.show(Seeded((Message("user", "My bill?"), Message("assistant", "One moment."))))
    display.show(HandedOff("billing"))
    shown = display.console.file.getvalue()
    assert all(it in shown for it in ("My bill?", "One moment.", "billing takes"))
