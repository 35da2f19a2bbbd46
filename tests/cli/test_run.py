import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Answer, Call, Fail, Server, Think

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e"


def test_a_pipe_gets_the_answer_alone(treadle, desk, server):
    server.script += [[Think("Sum them."), "Adding.", Call("add", {"a": 2, "b": 3})], "It is 5."]
    code, out, err = treadle("run", "desk", "What", "is 2+3?")
    assert (code, out) == (0, "It is 5.\n")
    assert err.splitlines() == ["Sum them.", "Adding.", "→ add(a=2, b=3)", "  ← 5"]
    assert server.requests[0].system == "You run the desk."
    assert server.requests[0].user_texts == ["What is 2+3?"]


def test_what_tools_print_stays_out_of_the_output(treadle, desk, server):
    with (desk / "tools.py").open("a") as tools:
        tools.write("print('loading')")
    server.script += [Call("noisy", {}), "Done."] * 2
    _, out, err = treadle("desk", "Go")
    assert out == "Done.\n"
    assert {"loading", "printed", "spawned"} <= set(err.split())
    events = [json.loads(line) for line in treadle("desk", "Go", "--json").out.splitlines()]
    assert events[-1]["text"] == "Done."
    assert treadle("call", "desk", "noisy").out == "quiet\n"


@pytest.mark.parametrize("message", ["- check the milk", "-5 degrees?", "--json is a flag"])
def test_a_message_may_start_with_a_dash(treadle, desk, server, message):
    server.default = "Fine."
    assert treadle("desk", message).out == "Fine.\n"
    assert server.requests[0].user_texts == [message]
    assert treadle("desk", "Hi", "--contineu").code == 2


def test_help_is_a_command_too(treadle):
    assert treadle("help", "sessions") == treadle("sessions", "--help")


def test_text_that_was_retried_is_not_in_the_answer(treadle, desk, server):
    server.script += [Answer("Half an ans", fault="drop"), "Whole."]
    code, out, err = treadle("desk", "Hi")
    assert (code, out) == (0, "Whole.\n")
    assert "Trying again" in err


def test_a_new_agent_works_as_it_is_made(treadle, server, tmp_path):
    made = treadle("create", "mine")
    folder = Path(os.environ["XDG_DATA_HOME"], "treadle/agents/mine")
    assert str(folder) in made.out
    server.script += [Call("count_words", {"text": "a b c"}), "Three."]
    assert treadle("mine", "Count", "-m", "m", "--base-url", server.url).out == "Three.\n"
    assert server.requests[1].results == ["3"]
    (folder / "system.md").write_text("Edited.")
    assert "already exists" in treadle("create", "mine").err
    assert (folder / "system.md").read_text() == "Edited."


def test_create_takes_a_path(treadle, tmp_path):
    assert "treadle run ./agents/mine " in treadle("create", "./agents/mine").out
    assert treadle("call", "./agents/mine", "count_words", "a b").out == "2\n"
    assert (tmp_path / "agents/mine/system.md").exists()
    assert not Path(os.environ["XDG_DATA_HOME"], "treadle/agents").exists()


@pytest.mark.parametrize("name", ["a/..", "./my agent", "..", "echo", ""])
def test_create_refuses_a_name_that_could_not_be_run(treadle, name):
    assert treadle("create", name).code == 1
    assert not Path(os.environ["XDG_DATA_HOME"], "treadle").exists()


def test_piped_input_and_files_are_part_of_the_message(treadle, desk, server, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfsome\rnotes\r\n")
    (tmp_path / "a.PNG").write_bytes(b"\x89PNG\r\n\x1a\n")
    server.default = "Fine."
    treadle("desk", "Sum up", "-a", "notes.txt", "-a", "a.PNG", stdin=b"\xef\xbb\xbfpiped\r\n")
    said = "".join(server.requests[0].user_texts)
    assert "notes.txt:\n\nsome\nnotes\n" in said
    assert said.endswith("piped\n\nSum up")
    assert server.requests[0].media == 1


def test_sessions_are_saved_and_continued(treadle, desk, server):
    server.default = "Fine."
    treadle("desk", "one", "-s", "named")
    treadle("desk", "two")
    treadle("desk", "unsaved", "--no-save")
    treadle("desk", "three", "-c")
    treadle("desk", "four", "--session", "named")
    assert [seen.user_texts for seen in server.requests[3:]] == [["two", "three"], ["one", "four"]]
    assert len(treadle("sessions", "list").out.splitlines()) == 2


def test_a_continued_session_keeps_the_model_that_it_was_given(treadle, desk, server):
    with Server(default="Fine.") as other:
        treadle("desk", "one", "-m", "other", "--base-url", other.url)
        treadle("desk", "two", "-c")
    assert [seen.body["model"] for seen in other.requests] == ["other", "other"]
    assert not server.requests


def test_flags_reach_the_request(treadle, desk, server):
    server.script += [Call("add", {"a": 1}), "Two.", "Plain."]
    treadle("desk", "Go", "--tool", "add", "--thinking", "high")
    assert [seen.forced_tool for seen in server.requests] == ["add", None]
    assert server.requests[0].body["reasoning_effort"] == "high"
    treadle("desk", "Go", "--strategy", "xml")
    assert not server.requests[2].tools
    assert "add" in server.requests[2].system


def test_json_has_every_event_and_then_the_result(treadle, desk, server):
    server.script += [Call("add", {"a": 1}), "Two.", Fail(400, "No.")]
    code, out, err = treadle("desk", "Go", "--json")
    *events, result = map(json.loads, out.splitlines())
    assert {"TextDelta", "CallFinished", "TurnEnded"} <= {event["type"] for event in events}
    assert (code, err, result["status"], result["text"]) == (0, "", "completed", "Two.")
    assert result["cost"] > 0
    code, out, _ = treadle("desk", "Go", "--json")
    assert (code, json.loads(out.splitlines()[-1])["status"]) == (1, "failed")


def test_a_call_that_nobody_could_approve_is_rejected(treadle, desk, server, effects):
    server.script += [Call("pay", {"to": "bob", "cents": 5}), "I could not."]
    assert treadle("desk", "Pay", "--no-save").out == "I could not.\n"
    assert "Nobody is there" in server.requests[1].last
    assert effects() == []


def test_control_sequences_stay_text(treadle, desk, server):
    call = Call("pay", {"to": ESCAPES, "cents": 1})
    server.script += [
        [Think(ESCAPES), ESCAPES, Call("nope", {ESCAPES: 1}), call],
        Fail(400, ESCAPES),
    ]
    shown = [
        treadle("desk", ESCAPES, "-s", "s"),
        treadle("approvals", "list"),
        treadle("desk", "Again", "-s", "s"),
        treadle("sessions", "list"),
        treadle("sessions", "show", "s"),
        treadle("sessions", "show", "s", "--json"),
        treadle("sessions", "show", "s", "--step", "1"),
        exported := treadle("sessions", "export", "s"),
    ]
    assert json.dumps(ESCAPES) in json.dumps(json.loads(exported.out))
    for _, out, err in shown:
        assert "title" in out + err
        assert not set(out + err) & set("\x1b\x07\x9b\r\u202e")


def test_a_tool_that_raises_shows_the_users_own_line(treadle, desk, server):
    server.script += [Call("divide", {"by": 0}), "It failed."]
    code, _, err = treadle("desk", "Go")
    assert code == 0
    assert "return 1 / by" in err
    assert err.count("File ") == 1


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["run", "deks", "Hi"], "Did you mean 'desk'?"),
        (["desk"], "There is no message"),
        (["desk", "Hi", "-m", "claude-sonnet-5-6"], "ANTHROPIC_API_KEY"),
        (["desk", "Hi", "--tool", "ad"], "Did you mean 'add'?"),
        (["desk", "Hi", "--strategy", "xlm"], "Did you mean 'xml'?"),
        (["desk", "Hi", "-a", "nothing.txt"], "Cannot attach nothing.txt"),
        (["desk", "Hi", "--temporal", "127.0.0.1:1", "-m", "gpt-5"], "Workers use their own"),
        (["echo", "Hi", "--temporal", "127.0.0.1:1"], "cannot see a store in memory"),
        (["desk", "Hi", "-c"], "no session to continue"),
        (["desk", "Hi", "-c", "--no-save"], "only one of"),
        (["desk", "Hi", "--store", "x.txt"], "does not name a store"),
        (["run", "assistant", "Hi", "--base-url", "http://127.0.0.1/v1"], "name of a model"),
    ],
)
def test_a_mistake_is_named_with_no_traceback(treadle, desk, words, named):
    code, out, err = treadle(*words)
    assert (code, out) == (1, "")
    assert named in err
    assert "Traceback" not in err


def test_an_unreachable_server_is_named(treadle, desk):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        model = f"model: {{name: m, base_url: 'http://{address}/v1', max_retries: 0}}"
        (desk / "treadle.yml").write_text(model)
        code, _, err = treadle("desk", "Hi")
    assert code == 1
    assert address in err


def test_a_slip_in_a_command_is_a_usage_error(treadle):
    code, _, err = treadle("sesions", "list")
    assert code == 2
    assert 'Did you mean "sessions"' in err


def test_a_session_stays_with_its_agent(treadle, desk, server):
    server.default = "Fine."
    treadle("desk", "Hi", "-s", "s", "--store", "s.db")
    assert "with the agent 'desk'" in treadle("echo", "Hi", "-s", "s", "--store", "s.db").err


def test_ctrl_c_cancels_the_turn_and_keeps_the_session(treadle, desk, server):
    server.script += [Call("wait_for", {"name": "never"}), "Still here."]
    command = [sys.executable, "-m", "treadle", "desk", "Wait", "-s", "s"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert b"wait_for" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == b"The turn was cancelled.\n"
    assert process.returncode == 130
    assert "cancelled" in treadle("sessions", "list").out
    assert treadle("desk", "Hello?", "-c").out == "Still here.\n"


@pytest.mark.needs("sh")
def test_it_runs_with_its_input_and_output_closed(desk, server):
    server.default = "Fine."
    ran = subprocess.run(["sh", "-c", '"$0" -m treadle desk Hi <&- >&-', sys.executable])
    assert (ran.returncode, len(server.requests)) == (0, 1)


def test_help_loads_no_layer_and_no_command():
    command = [sys.executable, "-X", "importtime", "-m", "treadle", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "approvals" in ran.stdout
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "cyclopts" in loaded
    assert not loaded & {"aiohttp", "msgspec", "prompt_toolkit", "treadle.runtime"}


def test_models_says_which_keys_are_set(treadle, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hidden")
    out = treadle("models").out
    keys = {line.split("\t")[0]: line.split("\t")[-1] for line in out.splitlines()}
    assert (keys["openai"], keys["ollama"]) == ("set", "not needed")
    assert keys["anthropic"] == "missing: ANTHROPIC_API_KEY"
    assert "sk-hidden" not in out + treadle("models", "--json").out


@pytest.mark.needs("bash")
def test_bash_completes_commands_and_agents(treadle, desk, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script = (
        treadle("completion", "bash").out
        + """
        try() {
            COMP_WORDS=(treadle "$@"); COMP_CWORD=$#; COMP_LINE="treadle $*"
            COMP_POINT=${#COMP_LINE}; COMPREPLY=(); _treadle; echo "${COMPREPLY[*]}"
        }
        try sessions pr; try chat de
    """
    )
    ran = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert ran.stdout.split() == ["prune", "desk"]


@pytest.mark.parametrize("option", ["--store", "--model", "--base-url", "--principal"])
def test_a_blank_option_is_not_taken_for_the_default(treadle, desk, server, option):
    code, _, err = treadle("desk", "Hi", option, "")
    assert (code, "blank" in err, server.requests) == (2, True, [])


def test_an_attachment_is_known_by_its_bytes(treadle, desk, server, tmp_path):
    (tmp_path / "download").write_bytes(b"RIFF\xff\0\0\0WEBPVP8 ")
    (tmp_path / "error.png").write_text("Not found.")
    server.default = "Fine."
    treadle("desk", "Look", "-a", "download", "-a", "error.png")
    assert "data:image/webp;base64,UklGRv8AAABXRUJQVlA4IA==" in json.dumps(server.requests[0].body)
    assert (server.requests[0].media, "Not found." in server.requests[0].last) == (1, True)


def test_a_pipe_gets_plain_utf8_whatever_the_environment(desk, server):
    server.script += [["**Adding**", Call("add", {"a": 1})], "配送 €"]
    windows = os.environ | {"PYTHONIOENCODING": "cp1252", "FORCE_COLOR": "1"}
    command = [sys.executable, "-m", "treadle", "desk"]
    ran = subprocess.run(command, input="配送".encode(), capture_output=True, env=windows)
    assert (ran.stdout.decode(), server.requests[0].user_texts) == ("配送 €\n", ["配送"])
    assert b"\x1b" not in ran.stderr


def test_a_piped_chat_reads_text_as_run_does(treadle, desk, server):
    server.default = "Fine."
    code, _, err = treadle("chat", "desk", stdin=b"one\rtwo\r\ncaf\xe9\n")
    assert (code, "not UTF-8" in err) == (1, True)
    assert server.requests[-1].user_texts == ["one", "two"]


def test_options_may_come_before_the_agent(treadle, desk, server):
    server.default = "Fine."
    assert treadle("-s", "s", "desk", "Hi").out == "Fine.\n"
    assert treadle("--store", "s.db", "sessions", "list").code == 2


def test_a_name_that_a_folder_here_has_too_is_pointed_out(treadle, desk):
    assert treadle("call", "desk").err == ""
    treadle("create", "./desk")
    _, out, err = treadle("call", "desk")
    assert ("pay(" in out, "write ./desk" in err) == (True, True)
    os.chdir(desk.parent)
    assert treadle("call", "desk").err == ""


def test_the_user_is_told_of_an_attachment_that_was_refused(treadle, desk, server, tmp_path):
    server.images, server.default = False, "I see none."
    (picture := tmp_path / "cat.png").write_bytes(b"\x89PNG\r\n\x1a\n a cat")
    code, out, err = treadle("run", "desk", "Look", "-a", str(picture))
    assert (code, out) == (0, "I see none.\n")
    assert "did not get all of this part of your message: [cat.png" in err


TEAM = """
from treadle import Agent, Blocked, Model, tool
from treadle.plugins import AskUser

def no_codes(text):
    if "0451" in text:
        raise Blocked("No door codes.")

book = tool(lambda: "Booked for two.", name="book", ends_turn=True)
model = Model("small", base_url="{url}")
tables = Agent(name="tables", tools=[book], plugins=[AskUser()])
agent = Agent(model, handoffs=[tables], check_input=[no_codes], store="team.db")
"""


def test_a_team_asks_blocks_and_ends_on_a_tool(treadle, server, tmp_path):
    (tmp_path / "team.py").write_text(TEAM.format(url=server.url))
    question = Call("ask_user", {"question": "How many?"})
    server.script += [Call("transfer_to_tables"), question, Call("book")]
    asked, booked, blocked = (
        treadle("run", "team.py", text, "--session", "s") for text in ("A table", "Two", "0451")
    )
    assert "How many?" in asked.out + asked.err
    assert (booked.code, booked.out) == (0, "Booked for two.\n")
    assert (blocked.code, "No door codes." in blocked.err, len(server.requests)) == (1, True, 3)
