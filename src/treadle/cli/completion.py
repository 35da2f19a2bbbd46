"""`treadle completion`."""

from typing import Literal

from treadle.cli.app import build_app


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print a script that completes commands in your shell.

    Args:
        shell: Save its script to a file, and source that from the shell's start-up file.
    """
    print(build_app().generate_completion(shell=shell))
