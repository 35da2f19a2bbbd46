"""How well and how fast `Memory` searches, on LoCoMo (github.com/snap-research/locomo).

    python -m benchmarks.memory.search FOLDER
    python -m benchmarks.memory.search FOLDER --messages 1000000

FOLDER holds the ten conversations of its data/locomo10.zip, a JSON file each. The data is by
Maharana and others (2024), and is not part of this project.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import statistics
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from treadle import Agent, Message, Principal, ScriptedModel
from treadle.plugins import Memory
from treadle.types import Seeded, SessionStarted

ADVERSARIAL = 5
"""The category of the questions that have no answer."""


def sessions_of(conversation):
    """Each session's time, and its turns by id. A turn is its speaker, text and any caption."""
    for name, turns in conversation.items():
        if re.fullmatch(r"session_\d+", name):
            date = datetime.strptime(conversation[f"{name}_date_time"], "%I:%M %p on %d %B, %Y")
            yield (
                date.replace(tzinfo=UTC).timestamp(),
                {
                    turn["dia_id"]: Message(
                        "user" if turn["speaker"] == conversation["speaker_a"] else "assistant",
                        f"{turn['speaker']}: {turn['text']} {turn.get('blip_caption', '')}".strip(),
                    )
                    for turn in turns
                },
            )


async def recalls(agent, name, conversation):
    """For each question, the share of its evidence turns that is among the first ten hits."""
    principal, turns = Principal(name), {}
    for number, (at, messages) in enumerate(sessions_of(conversation)):
        session = f"{name}-{number}"
        events = [SessionStarted(agent.name, name, at=at), Seeded(tuple(messages.values()), at=at)]
        await agent.open_store.append(session, events, after=0)
        turns |= {id: (session, message.text) for id, message in messages.items()}
    shares = []
    for case in conversation["qa"]:
        evidence = set(re.findall(r"D\d+:\d+", " ".join(case["evidence"]))) & turns.keys()
        if evidence and case["category"] != ADVERSARIAL:
            hits = await agent.services["memory"].search(case["question"], principal=principal)
            found = {(hit.session, hit.text) for hit in hits}
            shares.append(sum(turns[id] in found for id in evidence) / len(evidence))
    return shares


async def quality(agent, conversations):
    names = sorted(conversations)
    for label, some in [("Tuned on", names[:5]), ("Held out", names[5:])]:
        shares = [it for name in some for it in await recalls(agent, name, conversations[name])]
        print(f"{label} {some}: {statistics.mean(shares):.3f} at 10, {len(shares)} questions")


async def speed(agent, conversations, count):
    """The worst case: one principal has all the messages, in sessions of a hundred."""
    chance, principal = random.Random(0), Principal("one")
    sessions = [it for each in conversations.values() for it in sessions_of(each)]
    messages = [message for _, session in sessions for message in session.values()]
    questions = [case["question"] for each in conversations.values() for case in each["qa"]]
    for number in range(count // 100):
        await agent.session(f"s{number}", principal=principal).seed(chance.choices(messages, k=100))

    async def timed(query):
        cpu, wall = time.process_time(), time.perf_counter()
        await agent.services["memory"].search(query, principal=principal)
        return 1000 * (time.process_time() - cpu), 1000 * (time.perf_counter() - wall)

    print(
        "First search, which builds the index: {:.0f} ms CPU, {:.0f} wall".format(*await timed("a"))
    )
    times = [await timed(question) for question in chance.sample(questions, 300)]
    for label, each in zip(("CPU", "Wall"), map(sorted, zip(*times, strict=True)), strict=True):
        print(f"{label}: median {each[150]:.1f} ms, 95% {each[285]:.1f}, worst {each[-1]:.1f}")
    print("Only common words: {:.1f} ms CPU, {:.1f} wall".format(*await timed("you and my")))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB")


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--messages", type=int, help="time a search of this many")
    options = parser.parse_args()
    files = sorted(options.folder.rglob("[0-9]*.json"))
    if len(files) != 10:
        parser.error(f"{options.folder} has {len(files)} conversations, not LoCoMo's ten.")
    conversations = {file.stem: json.loads(file.read_bytes()) for file in files}
    with tempfile.TemporaryDirectory() as folder:
        async with Agent(ScriptedModel(), plugins=[Memory()], store=f"{folder}/log.db") as agent:
            if options.messages:
                await speed(agent, conversations, options.messages)
            else:
                await quality(agent, conversations)


if __name__ == "__main__":
    asyncio.run(main())
