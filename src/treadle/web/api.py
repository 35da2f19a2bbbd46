"""The HTTP API. A client sends only new text, or an id and a decision, and never history."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

from msgspec import Meta, Struct, field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from treadle.runtime import past_request
from treadle.sessions import delete_session
from treadle.tools.plain import jsonable
from treadle.types import events as log
from treadle.types.data import new_id
from treadle.web.access import Visit
from treadle.web.attachments import IMAGE_TYPES, Upload, as_prompt, find_attachment
from treadle.web.controller import ChatController
from treadle.web.deciding import withdraw_requests
from treadle.web.patches import Patcher, with_html
from treadle.web.sse import KEEP_ALIVE, EventStream, frame, snapshots

Id = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f]{1,200}\Z")]
Reason = Annotated[str, Meta(max_length=10_000)]


class _Body(Struct, forbid_unknown_fields=True):
    pass


class _MessageBody(_Body):
    text: str = ""
    attachments: list[Upload] = field(default_factory=list)
    id: Id = field(default_factory=new_id)
    steer: bool = False


class _AnswerBody(_Body):
    result: Any = None
    error: Reason | None = None


class _ClaimBody(_Body):
    client: Id
    seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None


class _ForkBody(_Body):
    turns: Annotated[int, Meta(ge=0)] | None = None


class _ActionBody(_Body):
    input: Any = None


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
    return [
        {"id": info.id, "title": info.title, "updated_at": info.updated_at, "waiting": info.waiting}
        for info in await visit.site.agent.bind(visit.user).sessions(limit=visit.number("limit"))
    ]


async def start_session(visit: Visit) -> Any:
    message = await visit.body(_MessageBody)
    # A session is named after its first message, so a resend makes no second one.
    return await _send(visit.chat_named("message", message.id), message)


async def send_message(visit: Visit) -> Any:
    return await _send(await visit.chat(), await visit.body(_MessageBody))


async def _send(chat: ChatController, message: _MessageBody) -> Any:
    prompt: list[Any] = [upload.content() for upload in message.attachments]
    if message.text.strip():
        prompt.append(message.text)
    id = await (chat.steer if message.steer else chat.run)(as_prompt(prompt), id=message.id)
    return {"session": chat.session.id, "id": id}


async def list_messages(visit: Visit) -> Any:
    chat = await visit.chat(reading=True)
    await chat.store.load(chat.session)
    messages = chat.store.snapshot.messages[: visit.number("before")]
    earlier = max(len(messages) - last, 0) if (last := visit.number("last")) else 0
    return {"earlier": earlier, "messages": await with_html(messages[earlier:])}


async def stream_events(visit: Visit) -> Response:
    chat = await visit.chat(reading=True)
    after = visit.number("after", visit.request.headers.get("last-event-id"))
    has = await chat.store.load(chat.session, after or 0)
    patcher = Patcher(has, visit.number("last"), visit.can_approve)
    return EventStream(_patches(chat, patcher), partial(visit.ended, with_server=True))


async def _patches(chat: ChatController, patcher: Patcher) -> AsyncGenerator[bytes, None]:
    chat.store.follow(chat.session)
    latest = snapshots(chat.store, lambda: patcher.draft.is_behind)
    async with aclosing(chat.store) as store, aclosing(latest):
        async for snapshot in latest:
            if store.failure:
                return  # The client attaches again, and is then told what is wrong.
            patch = await patcher.patch(snapshot)
            yield frame(patch, patch.get("seq")) if patch else KEEP_ALIVE


async def stop(visit: Visit) -> None:
    await (await visit.chat()).abort()


async def stop_thread(visit: Visit) -> None:
    """Stop a turn for an AG-UI or Vercel client, which knows its own id and not the session's."""
    await visit.chat_named("thread", visit.request.path_params["thread"]).abort()


async def resume(visit: Visit) -> None:
    await (await visit.chat()).resume()


async def fork(visit: Visit) -> Any:
    session, turns = (await visit.chat()).session, (await visit.body(_ForkBody)).turns
    if turns and turns > (has := len((await session.state()).turns)):
        raise HTTPException(422, f"The session has {has} turns, not {turns}.")
    return {"session": (await session.fork(turns)).id}


async def delete(visit: Visit) -> None:
    session = (await visit.chat()).session
    await withdraw_requests(session)
    await delete_session(session.store, session.id)


async def act(visit: Visit) -> Any:
    chat, body = await visit.chat(), await visit.body(_ActionBody)
    return {"result": jsonable(await chat.act(visit.request.path_params["name"], body.input))}


async def download(visit: Visit) -> Response:
    chat = await visit.chat(reading=True)
    if not (media := await find_attachment(chat.session, visit.request.path_params["id"])):
        raise HTTPException(404, "The session has no such attachment.")
    kind = media.media_type if media.media_type in IMAGE_TYPES else "application/octet-stream"
    disposition = f"attachment; filename*=UTF-8''{quote(media.name or 'file', safe='')}"
    return Response(media.data, media_type=kind, headers={"content-disposition": disposition})


async def claim(visit: Visit) -> Any:
    chat, body = await visit.chat(), await visit.body(_ClaimBody)
    return {"granted": await chat.claim(visit.request.path_params["id"], body.client, body.seconds)}


async def answer(visit: Visit) -> None:
    chat, body, id = (
        await visit.chat(),
        await visit.body(_AnswerBody),
        visit.request.path_params["id"],
    )
    await (chat.answer(id, body.result) if body.error is None else chat.reject(id, body.error))


async def list_steps(visit: Visit) -> Any:
    return await asyncio.to_thread(_timeline, await _inspected_events(visit))


async def show_request(visit: Visit) -> Any:
    """The exact request of a step, system prompt included."""
    events, step = (
        await _inspected_events(visit),
        visit.number("step", visit.request.path_params["step"]),
    )
    if not step or step > sum(type(event) is log.Replied for event in events):
        raise HTTPException(404, f"The session has no step {step}.")
    model, request = past_request(events, step)
    return model.prepare(request)


async def _inspected_events(visit: Visit) -> list[log.Event]:
    if not visit.can_inspect:
        raise HTTPException(403, "You may not inspect sessions. The app's `can_inspect` decides.")
    return await (await visit.chat(reading=True)).session.events()


def _timeline(events: list[log.Event]) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    calls: dict[str, list[dict[str, Any]]] = {}
    turn = -1
    for event in events:
        if isinstance(event, log.TurnStarted):
            turn += 1
        elif isinstance(event, log.Replied):
            reply = event.reply
            steps.append(
                {
                    "step": len(steps) + 1,
                    "turn": turn,
                    "at": event.at - event.duration,
                    "duration": event.duration,
                    "model": reply.model_id,
                    "finish_reason": reply.finish_reason,
                    "input_tokens": reply.usage.input_tokens,
                    "cache_read_tokens": reply.usage.cache_read_tokens,
                    "output_tokens": reply.usage.output_tokens,
                    "cost": reply.charge(event.at).cost,
                    "calls": [],
                }
            )
            calls = dict.fromkeys(event.call_ids, steps[-1]["calls"])
        elif isinstance(event, log.CallFinished) and event.call_id in calls:
            call = {"name": event.name, "outcome": event.outcome, "duration": event.duration}
            calls[event.call_id].append(call)
    return steps
