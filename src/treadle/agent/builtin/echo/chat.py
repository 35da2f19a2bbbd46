"""A chat on stdin. A line is sent when the session is idle, and steers it when it is busy."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator

from treadle import CallFinished, CallStarted, Event, Host, LiveEvent, Session, TextDelta


def stdin_chat(host: Host) -> None:
    async def chat(session: Session[str]) -> None:
        host.on_stream(show)
        host.on_event(show)
        print(f"Session {session.id}. Try: echo hello", file=sys.stderr)
        async for line in typed_lines():
            idle = (await session.state()).idle
            await (session.send(line) if idle else session.steer(line))
        await session.wait()

    host.provide("chat", chat)  # `treadle chat` hands its session to this service.


def show(session: str, event: Event | LiveEvent) -> None:
    match event:
        case TextDelta():
            text = event.text
        case CallStarted():
            text = f"[call] {event.name} {event.arguments}\n"
        case CallFinished():
            text = f"[{event.outcome}] {event.text}\n"
        case _:
            return
    # A control character in a model's or a tool's text must not command the terminal.
    print("".join(c if c.isprintable() or c == "\n" else "?" for c in text), end="", flush=True)


async def typed_lines() -> AsyncIterator[str]:
    """Read on a daemon thread, with no buffer to lock, so that Ctrl-C can end the process."""
    lines: asyncio.Queue[bytes] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def read() -> None:
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            for line in stdin:
                loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, b"")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        if text := line.decode("utf-8-sig", "replace").strip():
            yield text
