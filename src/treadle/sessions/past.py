"""Lists and dicts of which a checkpoint holds only the end.

A run looks at the last few turns, so it never asks for more. Whoever does ask gets the right
answer all the same, because the start is then folded from the log.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import chain
from typing import Any


def key_digest(key: str) -> bytes:
    return blake2b(repr(key).encode(), digest_size=5).digest()


class Partial:
    def __init__(self, start: Callable[[], Any], skipped: int, digests: bytes, end: Any) -> None:
        self.start = start
        """Gives the first `skipped` items, which `end` follows."""
        self.skipped = skipped
        self.digests = digests
        """Those of the skipped keys. A false match costs only the fold."""
        self.end = end

    def __len__(self) -> int:
        return self.skipped + len(self.end)

    def __iter__(self) -> Iterator[Any]:
        return chain(self.start(), self.end)

    def __reversed__(self) -> Iterator[Any]:
        yield from reversed(self.end)
        yield from reversed(self.start())


class PartialList(Partial, Sequence[Any]):
    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[place] for place in range(len(self))[at]]
        at = range(len(self))[at]
        return self.start()[at] if at < self.skipped else self.end[at - self.skipped]

    def __eq__(self, other: object) -> bool:
        return list(self) == other

    def append(self, item: Any) -> None:
        self.end.append(item)


class PartialDict(Partial, Mapping[str, Any]):
    def _holder(self, key: str) -> Any:
        skipped = key not in self.end and key_digest(key) in self.digests and key in self.start()
        return self.start() if skipped else self.end

    def __getitem__(self, key: str) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._holder(key)[key] = value
