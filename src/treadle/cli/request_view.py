"""A request for approval. Nothing in it is shortened or hidden, since a person agrees to it."""

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from treadle.cli.text import as_json, inert, one_line, visible
from treadle.types import Pending

_GUTTER = "  │ "


def request_view(request: Pending, footer: str, console: Console) -> Text:
    tool = visible(one_line(request.tool, 200))
    reason = one_line(request.reason.removeprefix(f"{request.tool} "), 500)
    lines = [Text(f"? {tool}", "bold yellow")]
    lines[0].append(f" {reason}" if reason[:1].islower() else f": {reason}", "not bold")
    width = console.width if console.is_terminal else None
    for name, value in request.arguments.items():
        lines += _argument(name if name.isidentifier() else as_json(name), value, width)
    if width and len(lines) > console.height - 6:  # The question and the input need room too.
        lines.append(Text(f"This call of {tool} has {len(lines):,} lines. Scroll up.", "bold red"))
    lines += [Text(inert(footer))] * bool(footer)
    return Text("\n").join(lines)


def _argument(name: str, value: object, width: int | None) -> list[Text]:
    """Each line of a value that takes several is marked, so none can pass for an argument."""
    bare = isinstance(value, str) and value.strip() and ("\n" in value or value == value.strip())
    rows = [
        visible(row.expandtabs(4)) for row in str(value if bare else as_json(value)).split("\n")
    ]
    label = f"  {visible(name)}: "
    if len(rows) == 1 and not (width and cell_len(label + rows[0]) > width):
        return [Text.assemble((label, "yellow"), rows[0])]
    lines = [Text(label.rstrip(), "yellow")]
    for row in rows:
        first, *rest = (chop_cells(row, max(width - len(_GUTTER), 2)) if width else [row]) or [""]
        lines.append(Text.assemble((_GUTTER, "yellow"), first))
        lines += [Text.assemble(("  ↪ ", "yellow"), piece) for piece in rest]
    return lines
