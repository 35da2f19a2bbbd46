"""What waits for a person in any session, and what came of it, as the logs tell."""

import asyncio
import heapq
import time
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from treadle.agent import Agent
from treadle.errors import StoreError
from treadle.sessions import SessionInfo, Store
from treadle.sessions.effects import child_session
from treadle.sessions.manage import unsettled_calls
from treadle.sessions.store import Selection
from treadle.tools.redaction import HIDDEN, scrubbed
from treadle.types import CallId, Pending
from treadle.types import events as log
from treadle.types.messages import text_of
from treadle.web.tool_facts import ToolFacts, decision_of

_HISTORY_SESSIONS = 1000


class Entry(Struct):
    """A request, or a call in doubt. It has no result, which is part of the conversation."""

    request: Pending
    at: float
    """When it last changed."""
    state: Literal["open", "unsettled", "closed"] = "closed"
    decision: str = ""
    by: str = ""
    reason: str = ""
    edits: dict[str, Any] | None = None
    outcome: str = ""
    failure: str = ""
    settled_by: str = ""


class Ledger:
    """One session's entries, folded from its log and from those of sub-agents that have asked."""

    def __init__(self, tools: ToolFacts, info: SessionInfo) -> None:
        self.entries: dict[str, Entry] = {}
        self._tools, self._info = tools, info
        self._read = {info.id: 0}
        self._of_call: dict[CallId, Entry] = {}
        self._started: dict[CallId, log.CallStarted] = {}

    async def refresh(self, store: Store, seq: int) -> None:
        # A sub-agent's call ends with no event in its parent's log.
        runs = any(it.decision and not it.outcome for it in self.entries.values())
        if seq <= self._read[self._info.id] and not (runs and len(self._read) > 1):
            return
        logs, sessions = {}, list(self._read)
        for session in sessions:
            logs[session] = await store.read(session, self._read.get(session, 0))
            for it in logs[session]:
                if type(it) is log.ApprovalAsked and it.call_id != it.request.call_id:
                    sessions += {child_session(it.call_id)}.difference(sessions)
        for event in heapq.merge(*logs.values(), key=lambda event: event.at):
            self._add(event)
        self._read = {id: self._read.get(id, 0) + len(events) for id, events in logs.items()}

    def entry_of(self, call: log.CallStarted) -> Entry:
        """That of its last request or, if it never had one, its own."""
        if call.call_id not in self._of_call:
            request = self._tools.in_doubt(self._info.id, self._info.owner, call)
            self.entries[request.id] = self._of_call[call.call_id] = Entry(request, call.at)
        return self._of_call[call.call_id]

    def _add(self, event: log.Event) -> None:
        match event:
            case log.ApprovalAsked(request) if request.id not in self.entries:
                # A fork has copies of its original's requests.
                if request.session == self._info.id and is_for_approvers(request):
                    if earlier := self._of_call.get(request.call_id):
                        earlier.outcome = "not_run"
                    entry = self.entries[request.id] = Entry(request, event.at)
                    self._of_call[request.call_id] = entry
            case log.ApprovalDecided(id) if id in self.entries:
                entry, edits = self.entries[id], event.arguments
                entry.at, entry.by, entry.reason = event.at, event.by, event.reason
                entry.decision, shown = decision_of(event), entry.request.arguments
                if edits:  # A program may have changed a secret.
                    hidden = {it: HIDDEN for it in edits if HIDDEN in str(shown.get(it, HIDDEN))}
                    entry.edits = edits | hidden
            case log.CancelAsked(id) if id and id in self.entries:
                self.entries[id].at, self.entries[id].outcome = event.at, "not_run"
            case log.CallStarted(id) | log.UnknownInherited(log.CallStarted(id)):
                self._started[id] = event if isinstance(event, log.CallStarted) else event.started
                if id in self._of_call and isinstance(event, log.CallStarted):
                    self._of_call[id].outcome = self._of_call[id].settled_by = ""
            case log.CallFinished(id) if event.outcome != "waiting":
                self._finish(event, self._started.get(id))
            case log.CallResolved(id) if event.by and (id in self._started or id in self._of_call):
                entry = self._of_call.get(id) or self.entry_of(self._started[id])
                entry.at, entry.outcome, entry.settled_by = event.at, event.outcome, event.by

    def _finish(self, end: log.CallFinished, started: log.CallStarted | None) -> None:
        is_known = end.outcome not in ("unknown", "interrupted")
        if is_known:
            self._started.pop(end.call_id, None)
        if (entry := self._of_call.get(end.call_id)) and not entry.settled_by:
            entry.at, entry.outcome = end.at, end.outcome
            if started and is_known and end.is_error:
                shown = entry.request.arguments | (entry.edits or {})
                entry.failure = scrubbed(text_of(end.content[-1:])[:2000], started.arguments, shown)


class Desk:
    """An agent's entries. It keeps what it has read, so each look reads only what is new."""

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent = agent
        self._ledgers: dict[tuple[str, float], Ledger] = {}
        self._reading = asyncio.Lock()

    async def entries(self, *, history: bool = False) -> list[Entry]:
        """Those that wait and, with `history`, those of the latest sessions. Latest first."""
        agent, store, found = self._agent, self._agent.session("any").store, []
        await agent.start()  # Plugins find some tools only as they start.
        pending = {request.id for request in await agent.pending()}
        unsettled = await unsettled_calls(store, agent=agent.name)
        infos = {info.id: info for info, _ in unsettled}
        chosen = [Selection(agent=agent.name, waiting=True)]
        for selection in chosen + [Selection(agent=agent.name, limit=_HISTORY_SESSIONS)] * history:
            infos |= {info.id: info for info in await store.select(selection)}
        ledgers = {id: await self._ledger(store, info) for id, info in infos.items()}
        if history:
            self._ledgers = {(id, infos[id].created_at): it for id, it in ledgers.items()}
        in_doubt = {(it.id, ledgers[it.id].entry_of(call).request.id) for it, call in unsettled}
        for session, ledger in ledgers.items():
            for id, entry in ledger.entries.items():
                if (session, id) in in_doubt and not entry.settled_by:
                    found.append(replace(entry, state="unsettled"))
                elif entry.decision or entry.outcome:
                    found.append(replace(entry))
                elif id in pending:
                    found.append(replace(entry, state="open"))
                elif entry.request.expires_at <= time.time():
                    found.append(replace(entry, outcome="expired"))
        return sorted(found, key=lambda entry: -entry.at)

    async def _ledger(self, store: Store, info: SessionInfo) -> Ledger:
        key = info.id, info.created_at  # An id may be used again once its session is deleted.
        ledger = self._ledgers.setdefault(key, Ledger(ToolFacts(self._agent), info))
        async with self._reading:
            with suppress(StoreError):  # One damaged log must not close the desk.
                await ledger.refresh(store, info.seq)
        return ledger


def is_for_approvers(request: Pending) -> bool:
    """A client's tool, and a question that the next message answers, are the user's own."""
    return request.kind in ("approval", "question") and request.on_message != "answer"
