"""`treadle codegen`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from treadle.agent.code import import_or_make
from treadle.cli.app import COMPLETED, FAILED
from treadle.cli.stderr import note
from treadle.errors import ConfigError


def codegen(
    app: str,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("app_tools.py"),
    check: bool = False,
) -> int:
    """Write a typed module for the routes that a FastAPI app exposes.

    Args:
        app: module:attribute, naming the app or a function that returns it.
        output: The file to write.
        check: Write nothing, and fail if the file is missing or stale.
    """
    from treadle.routes import route_tools
    from treadle.routes.codegen import HEADER, generate

    found = import_or_make(app, "an app")
    # Which headers are sent is no part of the types.
    wanted = generate(route_tools(found, headers=lambda _: {}))
    present = output.read_text(encoding="utf-8-sig", errors="replace") if output.exists() else ""
    if present.rstrip() == wanted.rstrip():
        return COMPLETED
    if check:
        note(f"{output} is {'stale' if present else 'missing'}. Run this again without --check.")
        return FAILED
    if present.strip() and HEADER not in present:
        raise ConfigError(f"{output} was not written by this command. Choose another --output.")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(wanted, encoding="utf-8", newline="\n")
    note(f"Wrote {output}.")
    return COMPLETED
