"""The table of commands, and how any of them fails."""

import gc
import os
import re
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

COMPLETED, FAILED, USAGE, WAITING, INTERRUPTED = 0, 1, 2, 3, 130
"""The exit codes."""

_COMMANDS = {
    "run": "Send an agent one message.",
    "chat": "Talk with an agent.",
    "create": "Make a folder agent to edit.",
    "call": "Run one of an agent's tools, with no model.",
    "sessions": "List, show, copy, mend and delete saved conversations.",
    "approvals": "List and decide the requests that wait for a person.",
    "check": "Replay a workflow's waiting runs on its present code.",
    "eval": "Evaluate an agent on a suite of cases, or on a saved session.",
    "models": "List providers and presets, or check a model.",
    "serve": "Serve an agent over HTTP, with a web page.",
    "mcp": "Serve an agent's tools over MCP.",
    "worker": "Run an agent's turns for other processes.",
    "codegen": "Generate code for an app's tools.",
    "completion": "Print a script that completes commands in your shell.",
}


def build_app(*, with_version: bool = True) -> App:
    app = App(
        name="treadle",
        help="Run agents that call tools. `treadle AGENT MESSAGE` is short for `treadle run`.",
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        version_flags="--version" if with_version else (),
        result_action="return_int_as_exit_code_else_zero",
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    for place, (name, summary) in enumerate(_COMMANDS.items()):
        app.command(f"treadle.cli.{name}:{name}", name=name, help=summary, sort_key=place)
    return app


def main() -> NoReturn:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # Some schedulers leave a stream closed.
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, TextIOWrapper):
        # A pipe gets UTF-8, as it gives, on Windows too. A terminal may lack what a model writes.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        words = _with_dashes_as_text(_with_command(sys.argv[1:]))
        command = words[0] if words and words[0] in _COMMANDS else None
        if command:  # Its libraries are frozen, so that the collector never walks them.
            gc.disable()
            import_module(f"treadle.cli.{command}")
            gc.freeze()
            gc.enable()
        # cyclopts takes --version anywhere, but after a command it may be a tool's parameter.
        code = build_app(with_version=not command)(words)
        sys.stdout.flush()
    except CycloptsError:  # cyclopts has printed the error.
        code = USAGE
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = FAILED
    except Exception as error:
        from treadle.cli.stderr import report

        report(error)
        code = FAILED
    sys.exit(code)


def _with_command(words: list[str]) -> list[str]:
    """`treadle AGENT ...` means `treadle run AGENT ...`, unless it looks like a slip."""
    if not words or words[0] in (*_COMMANDS, "-h", "--help", "--version", "__complete"):
        return words
    if words[0].startswith("-"):  # Options may come before the agent.
        return ["run", *words] if _COMMANDS.keys().isdisjoint(words) else words
    if words[0] == "help":
        return [*words[1:], "--help"]
    from difflib import get_close_matches

    from treadle.agent.locate import named_agents

    is_agent = words[0] in named_agents() or os.path.exists(words[0])
    return ["run", *words] if is_agent or not get_close_matches(words[0], _COMMANDS) else words


def _with_dashes_as_text(words: list[str]) -> list[str]:
    """No option has a space in its name, so "- milk" and "-5 degrees?" are messages."""
    if words[:1] != ["run"]:
        return words
    return [f" {word}" if re.match(r"-[^=\s]*\s", word) else word for word in words]
