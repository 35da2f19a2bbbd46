import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.server import Answer, Call, Fail, Think

EXAMPLE = Path(__file__).parents[2] / "examples/echo"


class Terminal:
    """A tmux of its own, that runs one command."""

    def __init__(self, socket, folder, words):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", socket]
        command = f"{shlex.join([sys.executable, '-m', 'treadle', *words])}; echo exit=$?; read x"
        self.tmux("new-session", "-d", "-x", "100", "-y", "50", "-c", folder, "sh", "-c", command)

    def tmux(self, *words):
        ran = subprocess.run([*self._tmux, *words], check=True, capture_output=True)
        return ran.stdout.decode()

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def type(self, line):
        self.press("-l", line)
        self.press("Enter")

    def sees(self, text, times=1):
        deadline = time.monotonic() + 60
        while (screen := self.tmux("capture-pane", "-p", "-J", "-S", "-200")).count(text) < times:
            assert time.monotonic() < deadline, f"{text!r} is not in:\n{screen}"
            time.sleep(0.05)
        return screen


@pytest.fixture
def terminal(tmp_path):
    opened = []
    with tempfile.TemporaryDirectory() as short:  # A socket's path has a limit.

        def start(*words):
            opened.append(Terminal(f"{short}/{len(opened)}", tmp_path, words))
            return opened[-1]

        yield start
        for each in opened:
            each.tmux("kill-server")


@pytest.mark.needs("tmux")
def test_a_line_steers_a_turn_and_ctrl_c_cancels_one(terminal, desk, server, tmp_path):
    server.script += [
        [Think("It is slow."), Call("wait_for", {"name": "go"})],
        "Both **done**: List<T> \x1b]2;taken\x07 <http://a/%1b]2;taken%07>",
        Answer("Once upon a time", fault="hang"),
        Fail(400, "Not now."),
        "Still here.",
    ]
    chat = terminal("chat", "desk")
    chat.sees("›")
    chat.type("Wait")
    chat.sees('→ wait_for(name="go")')
    chat.type("And hurry")
    chat.sees("queued: And hurry")
    (tmp_path / "go").touch()
    chat.sees(r"Both done: List<T> \x1b]2;taken\x07")
    assert "taken" not in chat.tmux("display-message", "-p", "#{pane_title}")
    assert server.requests[1].turns[-2:] == [("result", "go is there"), ("user", "And hurry")]
    screen = chat.sees("20 out · $")
    assert screen.index("It is slow.") < screen.index("← go is there") < screen.index("› And hurry")

    chat.type("A story")
    chat.sees("Once upon a time")
    chat.press("C-c")
    chat.sees("The turn was cancelled.")
    chat.press("first", "M-Enter", "second", "Enter")
    chat.sees("Not now.")
    chat.type("/resume")
    assert chat.sees("Still here.").count("Not now.") == 1
    assert server.requests[-1].user_texts[0] == "Wait"
    assert server.requests[-1].last.endswith("first\nsecond")
    chat.press("Up")
    chat.sees("› /resume", times=2)
    chat.press("C-c", "C-d")
    assert "To go on: treadle chat desk --session" in chat.sees("exit=0")


@pytest.mark.needs("tmux")
def test_approvals_are_asked_in_place_and_outlast_the_chat(terminal, desk, server, effects):
    server.script += [
        [Call("pay", {"to": name, "cents": 5}) for name in ("ann", "bob")],
        Call("pay", {"to": "cy", "cents": 5}),
        Call("pay", {"to": "dee", "cents": 5}),
    ]
    chat = terminal("chat", "desk")
    chat.sees("›")
    chat.type("Pay them")
    chat.sees("to: ann")
    chat.type("y")
    chat.sees("to: bob")
    chat.type("pay cy instead")
    chat.sees("to: cy")
    assert server.requests[1].last.endswith("pay cy instead")
    chat.press("C-d")
    chat.sees("exit=0")
    assert effects() == ["ann 5"]

    chat = terminal("chat", "desk", "--continue")
    assert "› Pay them" in chat.sees("Allow it?")
    chat.type("yes")
    chat.sees("to: dee")
    chat.press("C-c")
    chat.sees("The turn was cancelled.")
    assert effects() == ["ann 5", "cy 5"]


@pytest.mark.needs("tmux")
def test_run_streams_and_asks_on_a_terminal(terminal, desk, server, effects):
    server.script += [Call("pay", {"to": "ann", "cents": 5}), Answer("Paid, and", fault="hang")]
    run = terminal("desk", "Pay")
    run.sees("Allow it?")
    run.type("y")
    run.sees("Paid, and")
    assert effects() == ["ann 5"]
    run.tmux("set-option", "remain-on-exit")  # Ctrl-C may end the shell too.
    run.press("C-c")
    assert "Paid, and" in run.sees("The turn was cancelled.")


@pytest.mark.needs("tmux")
@pytest.mark.parametrize("command", ["chat", "run"])
def test_what_is_typed_before_a_request_is_shown_does_not_answer_it(
    terminal, desk, server, effects, tmp_path, command
):
    pay = [Call("pay", {"to": name, "cents": 5}) for name in ("ann", "bob")]
    server.script += [Call("wait_for", {"name": "go"}), pay, "Done."]
    shown = terminal(command, "desk", *["Pay"] * (command == "run"))
    if command == "chat":
        shown.sees("›")
        shown.type("Pay")
    shown.sees("→ wait_for")
    shown.press("y", *["Enter"] * (command == "run"))
    if command == "chat":
        shown.sees("› y")
    (tmp_path / "go").touch()
    shown.sees("Allow it?")
    if command == "chat":
        shown.press("Enter")
        shown.sees("You typed this before")
        shown.press("BSpace")
    shown.press("n", "Enter", "y", "Enter")
    shown.sees("to: bob")
    shown.sees(
        "You typed this before" if command == "chat" else "Allow it?", 1 + (command == "run")
    )
    assert len(server.requests) == 2
    shown.press(*["y"] * (command == "run"), "Enter")
    shown.sees("Done.")
    assert effects() == ["bob 5"]


@pytest.mark.needs("tmux")
def test_leaving_keeps_the_last_message_and_a_turn_to_resume(terminal, treadle, desk, server):
    server.script += [Answer("Once upon", fault="hang"), "The end."]
    chat = terminal("chat", "desk", "-s", "s")
    chat.sees("›")
    chat.type("A story")
    chat.sees("Once upon")
    chat.press("Shorter", "Enter", "C-d")
    chat.sees("exit=0")
    assert treadle("sessions", "resume", "s").out == "The end.\n"
    assert server.requests[-1].last.endswith("Shorter")


@pytest.mark.needs("tmux")
def test_an_approval_from_another_process_ends_the_question(terminal, treadle, desk, server):
    server.script += [Call("pay", {"to": "ann", "cents": 5}), "Paid.", "Welcome."]
    chat = terminal("chat", "desk")
    chat.sees("›")
    chat.type("Pay")
    chat.sees("Allow it?")
    assert treadle("approvals", "approve", treadle("approvals", "list").out.split()[0]).code == 0
    chat.sees("Paid.")
    chat.type("Thanks")
    chat.sees("Welcome.")


@pytest.mark.needs("tmux")
@pytest.mark.parametrize("command", [["chat", "desk"], ["desk", "Go"]])
def test_a_question_shows_its_link_and_takes_an_answer(terminal, desk, server, command):
    (desk / "tools.py").write_text(
        "from treadle import ProxyTool\nvisit = ProxyTool('visit', '', {})"
    )
    server.script += [Call("visit", {"url": "https://id.example/7"}), "Thanks."]
    chat = terminal(*command)
    if "chat" in command:
        chat.sees("›")
        chat.type("Go")
    assert "https://id.example/7" in chat.sees("Your answer")
    chat.type("Code 41")
    chat.sees("Thanks.")
    assert server.requests[1].last == "Code 41"


@pytest.mark.needs("tmux")
def test_the_echo_stack_brings_its_own_chat(terminal):
    chat = terminal("chat", "echo")
    chat.sees("Try: echo hello")
    chat.type("echo hello")
    chat.sees("The tool said: HELLO")
    chat.press("C-d")
    chat.sees("exit=0")


@pytest.mark.parametrize("agent", ["echo", EXAMPLE])
def test_echo_makes_a_round_trip_and_keeps_the_session(treadle, tmp_path, agent):
    code, out, _ = treadle("chat", agent, "-s", "../s", stdin=b"\xef\xbb\xbfecho hello\r\n\n")
    assert code == 0
    assert out.splitlines()[-2:] == ["[ok] HELLO", "The tool said: HELLO"]
    events = [json.loads(line) for line in (tmp_path / "..%2Fs.jsonl").read_text().splitlines()]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert (events[0]["type"], events[-1]["type"]) == ("SessionStarted", "TurnEnded")


def test_echo_ends_quietly_with_no_input(treadle):
    assert treadle("chat", "echo")[:2] == (0, "")


def test_echo_steers_when_it_is_busy(treadle, tmp_path):
    out = treadle("chat", "echo", "-s", "s", stdin=b"echo one\necho two\n").out
    assert "ONE" in out and "TWO" in out
    log = (tmp_path / "s.jsonl").read_text()
    assert (log.count('"TurnStarted"'), log.count('"steer":true')) == (1, 1)


def test_slash_commands(treadle, desk, server, tmp_path):
    (desk / "shout.py").write_text(
        "def shout(host):\n    host.command('shout', lambda _, rest: rest.upper(), 'Be loud.')"
    )
    with (desk / "treadle.yml").open("a") as stack:
        stack.write("\nplugins: [shout.py]")
    (tmp_path / "a.txt").write_text("attached")
    server.default = "Fine."
    lines = [
        *("one", "two", "/undo", "/etc/hosts is gone", "/new", f"/model big {server.url}"),
        *("/attach a.txt", "four", "/tools", "/shout hi", "/help", "/cost", "/exit", "unread"),
    ]
    code, out, err = treadle("chat", "desk", stdin="\n".join(lines).encode())
    assert (code, out) == (0, "Fine.\n" * 4)
    assert server.requests[2].user_texts == ["one", "/etc/hosts is gone"]
    assert server.requests[3].body["model"] == "big"
    assert "".join(server.requests[3].user_texts) == "The file a.txt:\n\nattached\n\nfour"
    for expected in ("add(a, [b])", "\nHI\n", "Be loud.", "10 out"):
        assert expected in err
    assert "Did you mean 'shout'?" in treadle("chat", "desk", stdin=b"/shuot").err


def test_a_piped_line_never_approves(treadle, desk, server, effects):
    server.script += [Call("pay", {"to": "ann", "cents": 5})]
    assert treadle("chat", "desk", stdin=b"Pay\ny\n").code == 3
    assert effects() == []


def test_the_assistant_reads_freely_and_asks_before_any_change(treadle, server, tmp_path):
    (tmp_path / "a.txt").write_text("old text")
    server.script += [
        Call("explore", {"task": "What is in a.txt?"}),
        Call("read_file", {"path": "a.txt"}),
        "It has old text.",
        [
            Call("write_file", {"path": "b.txt", "content": "new"}),
            Call("bash", {"command": "rm a.txt"}),
        ],
        "Written.",
    ]
    code, _, err = treadle("assistant", "Tidy up", "-m", "m", "--base-url", server.url)
    assert code == 3, err
    assert str(tmp_path) in server.requests[0].system
    assert "write_file" not in server.requests[1].tools
    assert "old text" in server.requests[2].last
    assert not (tmp_path / "b.txt").exists()
    write, remove = (line.split()[0] for line in treadle("approvals", "list").out.splitlines())
    assert treadle("approvals", "approve", write).code == 3
    assert treadle("approvals", "reject", remove).out == "Written.\n"
    assert ((tmp_path / "a.txt").exists(), (tmp_path / "b.txt").read_text()) == (True, "new")


def test_the_assistant_asks_before_it_uses_the_users_mcp_servers(treadle):
    servers = {"mcpServers": {"own": shlex.join([sys.executable, "-m", "treadle", "mcp", "echo"])}}
    (config := Path(os.environ["XDG_CONFIG_HOME"], "treadle")).mkdir(parents=True)
    (config / "mcp.json").write_text(json.dumps(servers))
    code, _, err = treadle("call", "assistant", "own.echo", "hello")
    assert code == 3, err
    assert treadle("approvals", "approve", err.split()[-1]).out == "HELLO\n"


@pytest.mark.needs("tmux")
def test_earlier_messages_are_recalled_until_their_session_is_deleted(
    terminal, treadle, desk, server
):
    server.default = "Fine."
    treadle("desk", "Kept words", "-s", "kept")
    first = terminal("chat", "desk", "-s", "gone")
    first.sees("›")
    first.type("Secret words")
    first.sees("Fine.")
    first.press("C-d")
    first.sees("exit=0")
    treadle("sessions", "delete", "gone")
    chat = terminal("chat", "desk")
    chat.sees("›")
    chat.press("Up")
    chat.sees("› Kept words")


@pytest.mark.needs("tmux")
@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_workflows_question_is_asked_until_the_answer_fits(terminal, tmp_path, command):
    (tmp_path / "count.py").write_text(
        "from treadle import Workflow\n"
        "async def count(flow, what: str) -> None:\n"
        "    await flow.receive(f'{await flow.ask(what, int)}-packed')\n"
        "agent = Workflow(count)\n"
    )
    screen = terminal(command, "count.py", *["How many?"] * (command == "run"))
    if command == "chat":
        screen.sees("›")
        screen.type("How many?")
    screen.sees("Your answer:")
    screen.type("no")
    screen.sees("does not fit")
    screen.sees("Your answer:", 2)
    screen.type("12")
    screen.sees("12-packed")
