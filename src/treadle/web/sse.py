"""Server-sent events: the response, and the pace at which snapshots are taken for it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from treadle.web.snapshot import Snapshot
from treadle.web.store import ChatStore

Frames = AsyncGenerator[bytes, None]
KEEP_ALIVE = b":\n\n"
_FRAME_SECONDS = 0.06
_KEEP_ALIVE_SECONDS = 15


def frame(data: Any, id: int | None = None) -> bytes:
    head = b"" if id is None else b"id: %d\n" % id
    return b"%bdata: %b\n\n" % (head, msgspec.json.encode(data))


async def snapshots(
    store: ChatStore,
    has_ended: Callable[[], Awaitable[bool]],
    is_due: Callable[[], bool] = lambda: False,
) -> AsyncGenerator[Snapshot, None]:
    """The latest snapshot: once a frame if it has changed or `is_due`, else now and then.

    Changes that come while the consumer is busy are not queued: it gets only their sum.
    """
    changed, quiet_seconds = asyncio.Event(), _KEEP_ALIVE_SECONDS
    unsubscribe = store.subscribe(changed.set)
    try:
        while not await has_ended():
            if changed.is_set() or is_due() or quiet_seconds >= _KEEP_ALIVE_SECONDS:
                changed.clear()
                yield store.snapshot
                await asyncio.sleep(_FRAME_SECONDS)
                quiet_seconds = 0
            else:
                quiet_seconds += 1
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await changed.wait()
    finally:
        unsubscribe()


class EventStream(StreamingResponse):
    """A response that closes its frames as soon as it ends, also if its client has left."""

    def __init__(self, frames: Frames, headers: Mapping[str, str] | None = None) -> None:
        headers = {"x-accel-buffering": "no", **(headers or {})}  # For nginx.
        super().__init__(frames, headers=headers, media_type="text/event-stream")
        self._frames = frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._frames):
            with suppress(ClientDisconnect):
                await super().__call__(scope, receive, send)
