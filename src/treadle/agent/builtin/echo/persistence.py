"""Buffers each session's events, and drains them to `<session-id>.jsonl`."""

from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

import msgspec

from treadle import Event, Host


def persistence(host: Host, *, folder: Path = Path()) -> None:
    buffers: defaultdict[str, list[Event]] = defaultdict(list)

    @host.on_event
    def keep(session: str, event: Event) -> None:
        buffers[session].append(event)

    def drain() -> None:
        for session in list(buffers):
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / f"{quote(session, safe='')}.jsonl", "ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(buffers[session]))
            del buffers[session]

    host.on_flush(drain)
    host.on_dispose(drain)
