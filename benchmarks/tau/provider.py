"""Plays GPT-4o's recorded replies, as the `default` of the tests' model server."""

from collections import defaultdict
from itertools import pairwise

from tests.support.server import Call

RETRY = "retry_"


def reply(airline, seen):
    """The next recorded reply. Told that an outcome is unknown, it makes that call again."""
    messages = seen.body["messages"]
    replies = [it for it in messages if it["role"] == "assistant"]
    if messages[-1]["role"] == "tool" and seen.last.startswith("Outcome unknown"):
        call = replies[-1]["tool_calls"][0]["function"]
        return Call(call["name"], call["arguments"], f"{RETRY}{len(replies)}")
    place = sum(not it.get("tool_calls", [{"id": ""}])[0]["id"].startswith(RETRY) for it in replies)
    recorded = airline.messages(int(seen.body["model"].removeprefix("recording-")), "assistant")
    if place == len(recorded):  # tau-bench stopped it after 30 steps.
        return "The recording ends here."
    text, calls = recorded[place]["content"], recorded[place].get("tool_calls") or ()
    made = [Call(it["function"]["name"], it["function"]["arguments"], it["id"]) for it in calls]
    return [text, *made] if text else made


def extensions(requests):
    """For each follow-up request, whether it is the one before with more messages."""
    conversations = defaultdict(list)
    for seen in requests:
        conversations[seen.body["model"]].append(seen.body)
    return [
        new | {"messages": new["messages"][: len(old["messages"])]} == old != new
        for bodies in conversations.values()
        for old, new in pairwise(bodies)
    ]
