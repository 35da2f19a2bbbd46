"""Takes the model's place when no key is set. It matches a few phrases, and understands nothing."""

import json
import os
import re
from collections.abc import AsyncIterator
from decimal import Decimal

from treadle import ModelAdapter, ToolCall
from treadle.models import Request
from treadle.models.providers import PROVIDERS

HELP = """\
No API key is set, so I am a stand-in that knows six phrases:

- List my tickets
- Show ticket 1
- Reply on ticket 1: the lid is missing too
- Refund $49 on ticket 1
- Remember that I am away on Fridays
- What do you remember?"""


class StandIn(ModelAdapter):
    name = "stand-in"

    async def stream(self, request: Request) -> AsyncIterator[str | ToolCall]:
        last = request.messages[-1]
        if last.role == "tool":
            yield "\n\n".join(f"{result.name} said:\n\n    {result.text}" for result in last.parts)
        elif last.text.strip().lower().startswith("what do you remember"):
            facts = [json.loads(line) for line in request.system.splitlines() if line[:1] == "{"]
            yield "\n".join(f"- {fact['text']}" for fact in facts) or "Nothing yet."
        elif last.text.startswith("Your earlier call"):  # A kept request has been decided.
            yield last.text
        else:
            yield _call_for(last.text.strip()) or HELP


def unless_configured() -> StandIn | None:
    """The stand-in, unless a key or `TREADLE_MODEL` names a real model."""
    has_model = os.environ.get("TREADLE_MODEL") or any(
        provider.default_model and provider.key_from_environment()
        for provider in PROVIDERS.current.values()
    )
    return None if has_model else StandIn()


def _call_for(text: str) -> ToolCall | None:
    def said(pattern: str) -> re.Match[str] | None:
        return re.fullmatch(rf"{pattern}\.?", text, re.IGNORECASE | re.DOTALL)

    if said("list my tickets"):
        return ToolCall("1", "tickets.list", {})
    if found := said(r"show ticket (\d+)"):
        return ToolCall("1", "tickets.show", {"id": found[1]})
    if found := said(r"reply on ticket (\d+): (.+)"):
        return ToolCall("1", "tickets.reply", {"id": found[1], "text": found[2]})
    if found := said(r"refund \$(\d{1,9}(?:\.\d\d)?) on ticket (\d+)"):
        cents = int(Decimal(found[1]) * 100)
        return ToolCall("1", "refunds.create", {"id": found[2], "cents": cents, "reason": text})
    if found := said("remember that (.+)"):
        return ToolCall("1", "update_memory", {"action": "remember", "fact": found[1]})
    return None
