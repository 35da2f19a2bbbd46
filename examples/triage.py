"""Triage with handoffs. Run it with `python examples/triage.py`."""

import asyncio

from treadle import Agent, Context, tool

credits: dict[str, tuple[str, int]] = {}


@tool(idempotent=True)
def credit_invoice(invoice: str, cents: int, context: Context) -> str:
    """Take an amount off an invoice."""
    credits[context.idempotency_key] = invoice, cents
    return "Credited."


@tool(read_only=True)
def line_status(postcode: str) -> str:
    """Whether the network works at an address."""
    return "A cable is being mended until 18:00." if postcode.startswith("N") else "No fault."


billing = Agent(
    name="billing",
    description="Invoices and credits.",
    instructions="You settle billing questions. Hand anything else back to triage.",
    tools=[credit_invoice],
    handoffs=lambda: [agent],  # A function, since `agent` does not exist yet.
)
faults = Agent(
    name="faults",
    description="Connections that are slow or down.",
    instructions="You look into faults. Hand anything else back to triage.",
    tools=[line_status],
    handoffs=lambda: [agent],
)
agent = Agent(
    name="triage",
    description="Finds who can help.",
    instructions="Hand each customer to the colleague who can help. Answer nothing yourself.",
    handoffs=[billing, faults],
    store="memory",
)


async def main() -> None:
    for message in ("Invoice A-17 has a $5 fee twice.", "Also, my line in N1 is down."):
        result = await agent.run(message, session="ada")
        print(f"{result.agent}: {result.text}")


if __name__ == "__main__":
    asyncio.run(main())
