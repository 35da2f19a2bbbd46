"""A list that the model keeps of its work, and must finish."""

from dataclasses import dataclass
from typing import Literal

from treadle.errors import ConfigError, LimitReached, ToolError
from treadle.runtime import Host, Turn
from treadle.tools import Context, tool
from treadle.types import PluginEvent, Reminded

_MAX_ITEMS, _MAX_CHARS = 100, 500


@dataclass
class Todo:
    text: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


@tool(granted=True, idempotent=True)
async def write_todos(todos: list[Todo], context: Context) -> str:
    """Plan work of several steps, and keep the plan current. You cannot finish while any is open.

    Args:
        todos: The whole list, which replaces the last one. Leave out what no longer applies.
    """
    if len(todos) > _MAX_ITEMS:
        raise ToolError(f"The list holds at most {_MAX_ITEMS} todos. Drop the completed ones.")
    items = [{"text": " ".join(todo.text.split()), "status": todo.status} for todo in todos]
    for number, item in enumerate(items, 1):
        if not 0 < len(item["text"]) <= _MAX_CHARS:
            raise ToolError(f"Todo {number} needs a text of 1 to {_MAX_CHARS} characters.")
    turn = Turn.of(context)
    await turn.record(PluginEvent("todos", items))
    left = _open_todos(turn)
    return f"Saved. {len(items) - len(left)} of {len(items)} completed."


class Todos:
    """Gives the model `write_todos`, and lets no turn end while a todo is open.

    Args:
        max_reminders: How often a turn is sent back to work, before `LimitReached`.
    """

    def __init__(self, *, max_reminders: int = 3) -> None:
        if not isinstance(max_reminders, int) or max_reminders < 0:
            raise ConfigError(f"Todos: max_reminders must be 0 or more, not {max_reminders!r}.")
        self._max_reminders = max_reminders

    def setup(self, host: Host) -> None:
        host.tool(write_todos)
        host.on_stop(self._objection)

    def _objection(self, turn: Turn) -> Reminded | None:
        if not (left := _open_todos(turn)):
            return None
        if turn.progress.reminders.get("todos", 0) >= self._max_reminders:
            raise LimitReached(
                f"The model stopped with todos open: {'; '.join(left)}. "
                "Resume the session, or raise max_reminders."
            )
        reminder = "\n- ".join(("These todos are still open:", *left)) + (
            "\nDo them, and mark them completed with write_todos. If one no longer applies, or "
            "cannot be done without the user, take it off the list and say so in your answer."
        )
        return Reminded(reminder, "todos")


def _open_todos(turn: Turn) -> list[str]:
    todos = turn.state.plugin_data.get("todos") or ()
    return [todo["text"] for todo in todos if todo["status"] != "completed"]
