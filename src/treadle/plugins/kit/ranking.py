"""Ranks texts for a query, with SQLite's FTS5. Every built-in search uses it."""

import math
import re
import unicodedata
import weakref
from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from threading import Lock
from typing import Generic, TypeVar

from treadle.tools.results import storable

T = TypeVar("T")
Vector = Sequence[float]
Scores = dict[int, float]

_SCHEMA = """
    PRAGMA temp_store = MEMORY;
    CREATE VIRTUAL TABLE t USING fts5(words, content = '',
        tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'");
"""
_GROUP = 1 << 24
"""The rows of one group follow each other, and those of the next begin this far on."""
_MAX_WORDS, _CANDIDATES = 200, 300
_MAX_SCORED = 8000
"""Scoring takes time for each match, so past this many the commonest words are left out."""
_NEIGHBOURS = {-2: 0.25, -1: 0.3, 0: 1, 1: 0.55, 2: 0.3}
"""The share of a message's score that those near it get. An answer seldom repeats its question."""
# Every agent imports this file, so `re` compiles these when they are first used.
_FILLER = (  # Left out of a query that has other words. One that this misses only counts.
    "an?|the|of|to|in|on|at|for|with|and|or|is|are|was|were|be|been|do|does|did|has|have|had|"
    "what|when|where|which|who|why|how|s|that|this|it"
)
_CAMEL_CASE = r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
_UNSPACED = (  # Thai and Lao, Myanmar, Khmer, kana, Han and Hangul.
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U000323af]+"
)


class Ranking(Generic[T]):
    """An index in memory of items, by their texts. Its methods block; any thread may call them."""

    def __init__(self) -> None:
        import sqlite3

        self._db, self._lock = sqlite3.connect(":memory:", check_same_thread=False), Lock()
        self._db.executescript(_SCHEMA)
        weakref.finalize(self, self._db.close)
        self._items: dict[int, T] = {}
        self._lengths: dict[T, int] = {}
        self._vectors: dict[int, Vector] = {}
        self._last_rows: dict[str, int] = {}

    def __contains__(self, item: T) -> bool:
        return item in self._lengths

    def add(self, item: T, text: str, group: str = "", vector: Vector | None = None) -> None:
        """Append an item to a group, such as its conversation, unless the index has it."""
        with self._lock:
            if item not in self:
                row = self._last_rows.get(group, len(self._last_rows) * _GROUP) + 1
                self._db.execute("INSERT INTO t (rowid, words) VALUES (?, ?)", (row, _words(text)))
                self._last_rows[group], self._items[row], self._lengths[item] = row, item, len(text)
                if vector is not None:
                    self._vectors[row] = _unit(vector)

    def search(self, query: str, *, nearby: bool = False, vector: Vector | None = None) -> list[T]:
        """The items that have any word of the query, best first.

        With `nearby`, those around a match are found too. `vector` is the query's embedding.
        """
        with self._lock:
            scores = self._by_words(query)
            if vector is not None and self._vectors:
                self._add_meaning(scores, tuple(_unit(vector)))
            if nearby and scores:
                scores = self._with_neighbours(scores)
            return [self._items[row] for row in _best_first(scores)]

    def _by_words(self, query: str) -> Scores:
        """BM25, and more for a text that has more of the words."""
        count = f"SELECT count(*) FROM (SELECT 1 FROM t(?) LIMIT {_MAX_SCORED + 1})"
        counts = {term: self._db.execute(count, [term]).fetchone()[0] for term in _terms(query)}
        terms = sorted(filter(counts.__getitem__, counts), key=counts.__getitem__)
        rare = terms[: bisect(list(accumulate(counts[term] for term in terms)), _MAX_SCORED)]
        # Where all words are common, the latest texts that have each are scored alike.
        latest = f"SELECT rowid, 1 FROM t(?) ORDER BY rowid DESC LIMIT {_MAX_SCORED} / {len(terms)}"
        sql = "SELECT rowid, -bm25(t) FROM t(?)" if rare else latest
        found = defaultdict(list)
        for term in rare or terms:
            for row, score in self._db.execute(sql, [term]):
                found[row].append(score)
        return {row: sum(each) * math.sqrt(len(each)) for row, each in found.items()}

    def _add_meaning(self, scores: Scores, sought: Vector) -> None:
        """Models differ in their scale, so a text gains by its place among the nearest."""
        best = max(scores.values(), default=1)
        nearest = sorted(self._vectors, key=lambda row: math.dist(sought, self._vectors[row]))
        for place, row in enumerate(nearest[:_CANDIDATES]):
            scores[row] = scores.get(row, 0) + best * 5 / (10 + place)

    def _with_neighbours(self, scores: Scores) -> Scores:
        """A message gains from its neighbours, from its conversation's best, and by its length."""
        shared, best = defaultdict[int, float](float), dict[int, float]()
        for row in (top := _best_first(scores)[:_CANDIDATES]):
            best.setdefault(row // _GROUP, scores[row])
            for step, share in _NEIGHBOURS.items():
                if row + step in self._items:
                    shared[row + step] += share * scores[row]
        for row, score in shared.items():
            length = min(self._lengths[self._items[row]], 300)
            shared[row] = (score + best[row // _GROUP] / 2) * length**0.25
        return shared | {top[0]: math.inf}  # However short, the best match is first.


def passages(text: str, size: int) -> list[str]:
    """Cut a text into parts of at most `size` characters, after a space where there is one."""
    return re.findall(rf"(?s).{{1,{size}}}\Z|.{{1,{size - 1}}}\s|.{{{size}}}", text)


def _best_first(scores: Scores) -> list[int]:
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _words(text: str) -> str:
    """The text as FTS5 can split it. Scripts with no spaces become characters and their pairs."""
    text = unicodedata.normalize("NFKC", storable(text))
    split, unspaced = re.compile(_CAMEL_CASE).split, re.compile(_UNSPACED)
    parts = [it for word in text.split() if len(cut := split(word)) > 1 for it in cut]
    pairs = [one + two for run in unspaced.findall(text) for one, two in pairwise(run)]
    spaced = unspaced.sub(lambda run: f" {' '.join(run[0])} ", " ".join([text, *parts]))
    return " ".join([spaced.casefold(), *pairs])


def _terms(query: str) -> list[str]:
    """Each word in quotes, so that none is read as an operator."""
    letters = (it if unicodedata.category(it)[0] in "LNM" else " " for it in _words(query))
    words = list(dict.fromkeys("".join(letters).split()))
    telling = [word for word in words if not re.fullmatch(_FILLER, word)]
    return [f'"{word}"' for word in (telling or words)[:_MAX_WORDS]]


def _unit(vector: Vector) -> Vector:
    length = math.hypot(*vector) or 1
    return array("f", [value / length for value in vector])
