"""One agent for several companies. Run it with `python examples/back_office.py`."""

import asyncio
from dataclasses import dataclass, field
from urllib.parse import quote

from treadle import Agent, Budget, Context, Principal, ToolError, erase, tool


@dataclass
class Books:
    owed: dict[str, int]
    paid: list[tuple[str, int]] = field(default_factory=list)


BOOKS = {"acme": Books({"B-1": 12_000}), "globex": Books({"B-1": 700})}


def member(company: str, user: str) -> Principal:
    """Sessions and memory belong to the id, so that names the company too."""
    return Principal(f"{quote(company)}:{user}", ["tools:*"], {"tenant": company})


ADA = member("acme", "ada")


def tenant(principal: Principal) -> str:
    return principal.claims["tenant"]


@tool(read_only=True)
def bills(context: Context[Books]) -> dict[str, int]:
    """The company's bills, in cents."""
    return context.deps.owed


@tool(
    approval=True,
    on_message="keep",
    once_per=lambda bill, context: (tenant(context.principal), bill),
)
def pay(bill: str, cents: int, context: Context[Books]) -> str:
    """Pay a bill."""
    if bill not in context.deps.owed:
        raise ToolError("There is no such bill.")
    context.deps.paid.append((bill, cents))
    return "Paid."


agent = Agent(
    name="office",
    instructions="You pay the company's bills. Look the amount up first.",
    tools=[bills, pay],
    deps_for=lambda principal: BOOKS[tenant(principal)],
    budgets=[Budget(usd=50, per="month", key=tenant)],
    store="memory",
)


async def main() -> None:
    await agent.run("Pay bill B-1.", session="ada-1", principal=ADA)
    print((await agent.run("Has it gone out?", session="ada-1", principal=ADA)).text)

    for request in await agent.pending(claims={"tenant": "acme"}):  # Acme's controller pays half.
        half = {"cents": request.arguments["cents"] // 2}
        session = agent.session(request.session)
        print((await session.approve(request.id, by="controller", arguments=half)).text)

    print("Erased:", await erase(agent.open_store, ADA.id))


if __name__ == "__main__":
    asyncio.run(main())
