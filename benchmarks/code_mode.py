"""Requests and input tokens of given solutions, as plain calls and as one script.

    uv pip install --no-deps "tokenizers<1"
    python -m benchmarks.code_mode

No model solves anything here. Tokens are those of each OpenAI Chat request's JSON, by SmolLM2's
tokenizer, which is downloaded. No prompt cache is allowed for.
"""

import asyncio
import json
from dataclasses import dataclass

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.server import Call, Server
from treadle import Agent, tool
from treadle.plugins import CodeMode, Compaction


@dataclass
class Order:
    id: int
    customer: int
    cents: int
    late: bool


@dataclass
class Customer:
    id: int
    name: str
    country: str


ORDERS = [Order(n, n * 7 % 40, 500 + n * 37 % 9000, n % 20 == 0) for n in range(200)]
CUSTOMERS = [Customer(n, f"Customer {n}", ["DE", "FR", "JP"][n % 3]) for n in range(40)]


@tool(read_only=True)
async def list_orders(page: int) -> list[Order]:
    """The orders, 50 to a page. The pages are 0 to 3."""
    return ORDERS[page * 50 :][:50]


@tool(read_only=True)
async def get_customer(id: int) -> Customer:
    """One customer."""
    return CUSTOMERS[id]


async def refund(order: int) -> str:
    """Refund an order."""
    return f"Refunded {order}."


PAGES = [Call("list_orders", {"page": page}) for page in range(4)]
ALL_ORDERS = "orders = [it for page in range(4) for it in await list_orders(page)]\n"
JOIN = """import asyncio
people = await asyncio.gather(*[get_customer(id) for id in {it["customer"] for it in orders}])
german = {it["id"] for it in people if it["country"] == "DE"}
sum(it["cents"] for it in orders if it["customer"] in german)"""

# Each task has the plain calls, in rounds that depend on each other; the script; and its value.
TASKS = {
    "Join 200 orders with 40 customers": (
        [PAGES, [Call("get_customer", {"id": it.id}) for it in CUSTOMERS]],
        ALL_ORDERS + JOIN,
        sum(it.cents for it in ORDERS if CUSTOMERS[it.customer].country == "DE"),
    ),
    "Refund the 10 late ones of 200 orders": (
        [PAGES, [Call("refund", {"order": it.id}) for it in ORDERS if it.late]],
        ALL_ORDERS + "len([await refund(it['id']) for it in orders if it['late']])",
        10,
    ),
    "Look up one customer": (
        [[Call("get_customer", {"id": 3})]],
        "(await get_customer(3))['id']",
        3,
    ),
}


async def measure(tokenizer, task, replies, *plugins):
    async with Server(*replies, "Done.") as server:
        tools, plugins = [list_orders, get_customer, refund], [Compaction(enabled=False), *plugins]
        model = server.model("openai-chat")
        async with Agent(model, tools=tools, plugins=plugins, max_steps=100) as agent:
            result = await agent.run(task)
    assert not any(call.is_error for call in result.calls), result.calls[-1].text
    bodies = [json.dumps(seen.body, separators=(",", ":")) for seen in server.requests]
    tokens = sum(len(tokenizer.encode(body).ids) for body in bodies)
    return result, f"{len(bodies)}; {tokens:,}"


async def main():
    tokenizer = Tokenizer.from_file(
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    )
    print("| Task | One call a reply | All calls that can go together | One script |")
    for task, (rounds, code, value) in TASKS.items():
        _, singly = await measure(tokenizer, task, [call for calls in rounds for call in calls])
        _, together = await measure(tokenizer, task, rounds)
        script = [Call("run_code", {"code": code})]
        result, scripted = await measure(tokenizer, task, script, CodeMode())
        assert result.calls[-1].text == str(value)
        print(f"| {task} | {singly} | {together} | {scripted} |")


if __name__ == "__main__":
    asyncio.run(main())
