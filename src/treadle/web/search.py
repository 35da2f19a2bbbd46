"""Finds a user's sessions by what was said in them, as the app's `show` leaves it."""

from asyncio import to_thread
from functools import lru_cache
from typing import Any

from treadle.plugins.kit import Ranking, passages
from treadle.sessions import SessionInfo
from treadle.web.access import Visit
from treadle.web.snapshot import AssistantMessage, ChatMessage, UserMessage


async def search(visit: Visit, query: str) -> dict[SessionInfo, str]:
    """Each session that matches, best first, with its best passage."""
    agent, found = visit.site.agent.bind(visit.user), dict[SessionInfo, str]()
    own = {info.id: info for info in await agent.sessions()}
    if memory := agent.services.get("memory"):  # Its index says which logs are worth reading.
        hits = await memory.search(query, principal=visit.user, limit=200, nearby=False)
        own = {hit.session: own[hit.session] for hit in hits if hit.session in own}
    ranking, indexed = _index(visit.request.app, visit.user.id)
    for info in set(own.values()) - indexed:
        chat = visit.site.controller(info.id, principal=visit.user)
        await chat.store.load(chat.session)
        await to_thread(_add, ranking, info, chat.store.snapshot.messages)
        indexed.add(info)
    for id, created_at, passage in await to_thread(ranking.search, query):
        if id in own and own[id].created_at == created_at:  # Or it has been deleted since.
            found.setdefault(own[id], passage)
    return found


@lru_cache(16)
def _index(app: object, user: str) -> tuple[Ranking[Any], set[SessionInfo]]:
    return Ranking(), set()


def _add(ranking: Ranking[Any], info: SessionInfo, messages: tuple[ChatMessage, ...]) -> None:
    said = [it.text for it in messages if isinstance(it, UserMessage | AssistantMessage)]
    for passage in (passage for text in said for passage in passages(text, 300)):
        ranking.add((info.id, info.created_at, passage), passage, info.id)
