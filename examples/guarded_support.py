"""Support with checks on the way in and out. Run it with `python examples/guarded_support.py`."""

import asyncio
import re

from treadle import Agent, Blocked, ToolError, tool

replaced: list[str] = []


@tool(once_per=["order"])
def send_replacement(order: str) -> str:
    """Send an order again, free of charge."""
    replaced.append(order)
    return "It leaves the warehouse today."


def mask_cards(text: str) -> str:
    return re.sub(r"\b\d(?:[ -]?\d){12,18}\b", "[card number]", text)


def no_promises(answer: str) -> None:
    if "guarantee" in answer.lower():
        raise ToolError("Do not guarantee anything.")


on_topic = Agent(
    name="on_topic",
    instructions="Say whether this message is about an order from a shop.",
    output=bool,
)
agent = Agent(
    name="support",
    instructions="You help a shop's customers. Replace what has arrived broken.",
    tools=[send_replacement],
    check_input=[mask_cards, on_topic],  # In this order, so that no model sees a card.
    check_output=[no_promises],
    store="memory",
)


async def main() -> None:
    for message in ("Order 88 came cracked. I paid with 4242 4242 4242 4242.", "Write my essay."):
        try:
            print((await agent.run(message, session="ada")).text)
        except Blocked:
            print("I can only help with orders.")


if __name__ == "__main__":
    asyncio.run(main())
