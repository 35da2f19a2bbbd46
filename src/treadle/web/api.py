"""The HTTP API. A client sends only new text, or an id and a decision, and never history.

A handler's positional parameters come from its path, and its keyword ones from the JSON body. For
`{chat}` in a path, it gets the user's own session of that id.
"""

import asyncio
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

from msgspec import Meta
from starlette.exceptions import HTTPException
from starlette.responses import Response

from treadle.plugins.kit import open_record
from treadle.runtime import past_request
from treadle.sessions.log import Log
from treadle.sessions.manage import delete_session, unsettled_calls
from treadle.tools.plain import jsonable
from treadle.types import events as log
from treadle.types.data import SessionId, new_id
from treadle.web.access import Visit
from treadle.web.attachments import IMAGE_TYPES, Upload, as_prompt, find_attachment
from treadle.web.controller import ChatController
from treadle.web.patches import Patcher, with_html
from treadle.web.search import search
from treadle.web.sse import KEEP_ALIVE, EventStream, Frames, frame, snapshots
from treadle.web.timeline import timeline

Id = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f]{1,200}\Z")]
Reason = Annotated[str, Meta(max_length=10_000)]
_Title = Annotated[str, Meta(max_length=200)]
_Edit = Annotated[str, Meta(max_length=1_000_000)]
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]


async def about(visit: Visit) -> Any:
    site = visit.site
    return {
        "title": site.title,
        "description": site.agent.description,
        "suggestions": list(site.suggestions),
        "user": visit.user.id,
        "commands": {name: command.help for name, command in site.agent.commands.items()},
        "can_inspect": visit.can_inspect,
        "max_body": site.max_body,
    }


async def list_sessions(visit: Visit) -> Any:
    asked, limit = visit.request.query_params, visit.number("limit")
    if "query" in asked:
        found = await search(visit, asked["query"][:1000])
    else:
        page = visit.site.agent.bind(visit.user).sessions(limit=limit, after=asked.get("after"))
        found = dict.fromkeys(await page, "")
    names, rows = ("id", "title", "updated_at", "waiting", "cursor"), [*found][:limit]
    return [{name: getattr(row, name) for name in names} | {"passage": found[row]} for row in rows]


async def send_message(
    visit: Visit,
    chat: ChatController | None = None,
    *,
    text: str = "",
    attachments: tuple[Upload, ...] = (),
    id: Id | None = None,
    steer: bool = False,
) -> Any:
    id = id or new_id()
    # A new session is named after its first message, so a resend makes no second one.
    chat = chat or visit.chat_named("message", id)
    prompt: list[Any] = [upload.content() for upload in attachments]
    if text.strip():
        prompt.append(text)
    id = await (chat.steer if steer else chat.run)(as_prompt(prompt), id=id)
    return {"session": chat.session.id, "id": id}


async def list_messages(visit: Visit, chat: ChatController) -> Any:
    await chat.store.load(chat.session)
    messages = chat.store.snapshot.messages[: visit.number("before")]
    earlier = max(len(messages) - last, 0) if (last := visit.number("last")) else 0
    return {"earlier": earlier, "messages": await with_html(messages[earlier:])}


async def stream_events(visit: Visit, chat: ChatController) -> Response:
    after = visit.number("after", visit.request.headers.get("last-event-id"))
    patcher = Patcher(visit, await chat.store.load(chat.session, after or 0))
    ended = partial(visit.has_ended, with_server=True)

    async def patches() -> Frames:
        chat.store.follow(chat.session)
        latest = snapshots(chat.store, ended, lambda: patcher.draft.is_behind)
        async with aclosing(chat.store) as store, aclosing(latest):
            async for snapshot in latest:
                if store.failure:
                    return  # The client attaches again, and is then told what is wrong.
                patch = await patcher.patch(snapshot)
                yield frame(patch, patch.get("seq")) if patch else KEEP_ALIVE

    return EventStream(patches())


async def stop(visit: Visit, chat: ChatController) -> None:
    await chat.session.cancel(visit.request.query_params.get("message"))


async def stop_thread(visit: Visit, thread: str) -> None:
    """Stop a turn for an AG-UI or Vercel client, which knows its own id and not the session's."""
    await visit.chat_named("thread", thread).abort()


async def resume(visit: Visit, chat: ChatController) -> None:
    await chat.resume()


async def fork(
    visit: Visit, chat: ChatController, *, turns: Annotated[int, Meta(ge=0)] | None = None
) -> Any:
    if turns and turns > (has := len((await chat.session.state()).turns)):
        raise HTTPException(422, f"The session has {has} turns, not {turns}.")
    return {"session": (await chat.session.fork(turns)).id}


async def add_version(
    visit: Visit,
    chat: ChatController,
    *,
    message: Id,
    text: _Edit | None = None,
    id: Id | None = None,
) -> Any:
    marks = await _marks(visit)
    new = visit.chat_named("version", id or new_id()).session
    if not (await new.state()).started:  # Or else this request is a resend.
        first = marks.state.plugin_data.get(chat.session.id, {}).get("chat", chat.session.id)
        turn = await chat.revise(message, text, new.id)
        mark = {"chat": first, "of": chat.session.id, "turn": turn}
        await marks.append([log.PluginEvent(new.id, mark)])
    return {"session": new.id}


async def label(visit: Visit, chat: ChatController, *, title: _Title, pinned: bool = False) -> None:
    """A title is logged in its session, so that it goes with it. The user's marks point there."""
    session, marks = chat.session, await _marks(visit)
    named = log.PluginEvent("label", {"title": title, "pinned": pinned})
    before = (await session.state()).seq
    await session.note(lambda _: [named])
    [seq] = [event.seq for event in await session.events(before) if event.id == named.id]
    mark = marks.state.plugin_data.get(session.id, {}) | {"seq": seq, "at": named.at}
    await marks.append([log.PluginEvent(session.id, mark)])


async def list_marks(visit: Visit) -> Any:
    """By session: its title and pin, and which session it is a version of."""
    marks, found = await _marks(visit), dict[str, Any]()
    for id, mark in list(marks.state.plugin_data.items()):
        event: Any = await marks.store.event(SessionId(id), mark.get("seq", 0))
        found[id] = mark | (event.data if event and event.at == mark["at"] else {})
    return found


async def _marks(visit: Visit) -> Log:
    agent = visit.site.agent
    return await open_record(agent.session("any").store, "chats", agent.name, owner=visit.user.id)


async def delete(visit: Visit, chat: ChatController) -> None:
    session = chat.session
    own = await unsettled_calls(session.store, owner=visit.user.id, agent=visit.site.agent.name)
    if any(info.id == session.id for info, _ in own):
        raise HTTPException(409, "An action in this chat is still being checked. Try later.")
    await delete_session(session.store, session.id, by=visit.user.id)


async def act(visit: Visit, chat: ChatController, name: str, *, input: Any = None) -> Any:
    return {"result": jsonable(await chat.act(name, input))}


async def download(visit: Visit, chat: ChatController, id: str) -> Response:
    if not (media := await find_attachment(chat.session, id)):
        raise HTTPException(404, "The session has no such attachment.")
    kind = media.media_type if media.media_type in IMAGE_TYPES else "application/octet-stream"
    disposition = f"attachment; filename*=UTF-8''{quote(media.name or 'file', safe='')}"
    return Response(media.data, media_type=kind, headers={"content-disposition": disposition})


async def claim(
    visit: Visit, chat: ChatController, id: str, *, client: Id, seconds: _Seconds | None = None
) -> Any:
    return {"granted": await chat.claim(id, client, seconds)}


async def answer(
    visit: Visit, chat: ChatController, id: str, *, result: Any = None, error: Reason | None = None
) -> None:
    await (chat.answer(id, result) if error is None else chat.reject(id, error))


async def list_steps(visit: Visit, chat: ChatController) -> Any:
    return await asyncio.to_thread(timeline, await _inspected_events(visit, chat))


async def show_request(visit: Visit, chat: ChatController, number: str) -> Any:
    """The exact request of a step, system prompt included."""
    events = await _inspected_events(visit, chat)
    step = visit.number("step", number)
    if not step or step > sum(type(event) is log.Replied for event in events):
        raise HTTPException(404, f"The session has no step {step}.")
    model, request = past_request(events, step)
    return model.prepare(request)


async def _inspected_events(visit: Visit, chat: ChatController) -> list[log.Event]:
    if not visit.can_inspect:
        raise HTTPException(403, "You may not inspect sessions. The app's `can_inspect` decides.")
    return await chat.session.events()
