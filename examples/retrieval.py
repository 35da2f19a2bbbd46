"""Answers from documents, with quotes that are checked. Run `python examples/retrieval.py`."""

import asyncio
import re
import sqlite3
from dataclasses import dataclass

from treadle import Agent, ToolError, tool

DOCUMENTS = {
    "leave": "Staff have 27 days of leave a year. Up to 5 unused days carry over until March.",
    "travel": "Take the train for journeys under 6 hours. Claim expenses within 30 days.",
    "equipment": "Laptops are replaced every 4 years. Report a lost one on the same day.",
}
index = sqlite3.connect(":memory:", check_same_thread=False)
index.execute("CREATE VIRTUAL TABLE pages USING fts5(name, text, tokenize=porter)")
index.executemany("INSERT INTO pages VALUES (?, ?)", DOCUMENTS.items())


@dataclass
class Answer:
    text: str
    document: str
    quote: str


@dataclass
class NotCovered:
    reason: str


@tool(read_only=True)
async def search_handbook(words: str) -> dict[str, str]:
    """The documents that best match some words, by name."""
    query = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", words)) or '""'
    best = "SELECT name, text FROM pages WHERE pages MATCH ? ORDER BY rank LIMIT 2"
    return dict(index.execute(best, [query]))


def quote_is_real(answer: Answer | NotCovered) -> None:
    if isinstance(answer, Answer) and not (
        answer.quote.strip() and answer.quote in DOCUMENTS.get(answer.document, "")
    ):
        raise ToolError("That document does not have that quote. Copy it exactly.")


agent = Agent(
    name="handbook",
    instructions="Answer from the handbook alone, and quote the sentence that says so.",
    tools=[search_handbook],
    output=Answer | NotCovered,
    check_output=[quote_is_real],
)


async def main() -> None:
    print((await agent.run("Can I keep my unused leave?")).output)


if __name__ == "__main__":
    asyncio.run(main())
