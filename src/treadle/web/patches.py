"""The difference between two snapshots, as `static/client/patches.js` applies it."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import msgspec

from treadle.types import Pending
from treadle.web import markdown
from treadle.web.access import Visit
from treadle.web.snapshot import AssistantMessage, ChatMessage, Snapshot

_APART = ("messages", "text", "reasoning", "calls")
_FIELDS = [name for name in Snapshot.__struct_fields__ if name not in _APART]
_RENDERED_ON_THE_LOOP = 3000


class Patcher:
    """Remembers what one client has, which is all that is kept for it however slow it is."""

    def __init__(self, visit: Visit, has: Snapshot | None) -> None:
        """A client that `has` nothing is sent only the `last` messages of its query, or all."""
        self._sent: Snapshot | None = None
        self._messages = has.messages if has else None
        self._last = visit.number("last")
        self._visit = visit
        self.draft = markdown.Draft()

    async def patch(self, new: Snapshot) -> dict[str, Any]:
        old, self._sent = self._sent, new
        changed = [it for it in _FIELDS if not old or getattr(old, it) != getattr(new, it)]
        patch = {name: getattr(new, name) for name in changed}
        if "usage" in patch and not self._visit.can_inspect:
            patch["usage"] = msgspec.structs.replace(new.usage, cost=None)
        if "pending" in patch:
            patch["pending"] = [
                with_rights(it, await self._visit.can_approve(it)) for it in new.pending
            ]
        if "unknown" in patch:
            mine = [it for it in new.unknown if await self._visit.can_approve(it)]
            patch["unknown"] = [with_rights(it, True) for it in mine]
        if new.messages is not self._messages:
            patch |= await self._changed_messages(new.messages)
        for name in ("text", "reasoning"):
            if change := _change(getattr(old, name) if old else None, getattr(new, name)):
                patch[name] = change
        # Even with no new text, the draft may have some that waited for its tick.
        change = patch.get("text", {"add": ""})
        if "set" in change:
            self.draft = markdown.Draft()
        if new.text and (html := self.draft.add(change.get("set") or change["add"])):
            patch |= {"text": change, "html": html}
        if "output" in patch:
            had = old.output if old else {}
            patch["output"] = {id: _change(had.get(id), text) for id, text in new.output.items()}
        return patch

    async def _changed_messages(self, new: tuple[ChatMessage, ...]) -> dict[str, Any]:
        old, self._messages = self._messages, new
        patch: dict[str, Any] = {"length": len(new)}
        if old is None:
            patch["earlier"] = max(len(new) - self._last, 0) if self._last else 0
            places = list(range(patch["earlier"], len(new)))
        else:
            places = [i for i, message in enumerate(new) if i >= len(old) or old[i] is not message]
        shown = await with_html([new[place] for place in places])
        return patch | {"messages": list(zip(places, shown, strict=True))}


def with_rights(request: Pending, can_approve: bool) -> dict[str, Any]:
    unmasked = request.unmasked if can_approve else None
    return asdict(request) | {"can_approve": can_approve, "unmasked": unmasked}


async def with_html(messages: Sequence[ChatMessage]) -> list[Any]:
    """Messages as they are sent: each reply has its Markdown rendered, in `html`."""
    texts = {message.text for message in messages if isinstance(message, AssistantMessage)}

    def rendered() -> dict[str, str]:
        return {text: markdown.render(text) for text in texts}

    is_long = sum(map(len, texts)) > _RENDERED_ON_THE_LOOP
    html = await asyncio.to_thread(rendered) if is_long else rendered()
    return [
        msgspec.to_builtins(message) | {"html": html[message.text]}
        if isinstance(message, AssistantMessage)
        else message
        for message in messages
    ]


def _change(old: str | None, new: str) -> dict[str, str] | None:
    if old == new:
        return None
    return {"add": new[len(old) :]} if old and new.startswith(old) else {"set": new}
