"""`treadle completion`."""

from typing import Literal

from treadle.cli.app import build_app


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print a script that completes commands in your shell.

    Args:
        shell: For bash, put eval "$(treadle completion bash)" in ~/.bashrc.
    """
    print(build_app().generate_completion(shell=shell))
