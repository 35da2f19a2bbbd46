"""Server-sent events: the response, and the pace at which snapshots are taken for it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.web.snapshot import Snapshot
from treadle.web.store import ChatStore

KEEP_ALIVE = b":\n\n"
_FRAME_SECONDS = 0.06
_KEEP_ALIVE_SECONDS = 15


def frame(data: Any, id: int | None = None) -> bytes:
    head = b"" if id is None else b"id: %d\n" % id
    return b"%bdata: %b\n\n" % (head, msgspec.json.encode(data))


async def snapshots(
    store: ChatStore, is_due: Callable[[], bool] = lambda: False
) -> AsyncGenerator[Snapshot, None]:
    """The latest snapshot: once a frame if it has changed or `is_due`, else now and then.

    Changes that come while the consumer is busy are not queued: it gets only their sum.
    """
    changed = asyncio.Event()
    unsubscribe = store.subscribe(changed.set)
    try:
        while True:
            changed.clear()
            yield store.snapshot
            await asyncio.sleep(_FRAME_SECONDS)
            if not (changed.is_set() or is_due()):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                        await changed.wait()
    finally:
        unsubscribe()


class EventStream(Response):
    """A response that ends with its frames, when its client leaves, or with `ended`'s bytes."""

    def __init__(
        self,
        frames: AsyncGenerator[bytes, None],
        ended: Callable[[], Awaitable[bytes | None]],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.media_type = "text/event-stream"
        self.init_headers({"x-accel-buffering": "no", **(headers or {})})  # For nginx.
        self._frames = frames
        self._ended = ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write_body(body: bytes, *, more: bool) -> None:
            # From ASGI 2.4 on, a server raises this as well as saying that the client has left.
            with suppress(OSError):
                await send({"type": "http.response.body", "body": body, "more_body": more})

        async def write() -> None:
            async with aclosing(self._frames) as frames:
                async for body in frames:
                    await write_body(body, more=True)

        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        writing, ending = asyncio.create_task(write()), asyncio.ensure_future(self._ended())
        tasks: list[asyncio.Future[Any]] = [writing, ending, asyncio.create_task(disconnected())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not writing.cancelled():
            writing.result()
        last = ending.result() if writing.cancelled() and not ending.cancelled() else None
        await write_body(last or b"", more=False)
