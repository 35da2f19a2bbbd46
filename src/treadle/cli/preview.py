"""The unfinished part of a reply and a spinner, redrawn beneath what has been printed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from treadle.cli.display import Display
from treadle.cli.text import one_line

FRAME = 0.1


@contextmanager
def preview(display: Display) -> Iterator[None]:
    """Redraw on the event loop, since `Live`'s own thread would read the display as it changes."""
    spinner = Spinner("dots", style="dim")
    live = Live(
        Group(display, spinner), console=display.console, auto_refresh=False, transient=True
    )

    async def redraw() -> None:
        while True:
            await asyncio.sleep(FRAME)
            spinner.update(text=Text(one_line(display.doing, 60), "dim"))
            display.catch_up()
            live.refresh()

    redrawing = asyncio.create_task(redraw())
    display.framed = True
    try:
        with live:
            yield
    finally:
        redrawing.cancel()
        display.framed = False
        display.catch_up()
