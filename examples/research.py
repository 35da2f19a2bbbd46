"""Research with typed sub-agents. Run it with `python examples/research.py`."""

import asyncio
from dataclasses import dataclass

from treadle import Agent, ToolError, tool

RIDERS = {"tram": {2024: 410_000, 2025: 455_000}, "ferry": {2024: 98_000, 2025: 91_000}}


@dataclass
class Question:
    service: str
    years: list[int]


@dataclass
class Finding:
    claim: str
    change_percent: float


@dataclass
class Report:
    headline: str
    findings: list[Finding]


@tool(read_only=True)
def riders(service: str) -> dict[int, int]:
    """The journeys made on a service, by year."""
    if service not in RIDERS:
        raise ToolError(f"There are figures only for {', '.join(RIDERS)}.")
    return RIDERS[service]


analyst = Agent(
    name="analyst",
    description="Works out how one service's use has changed.",
    instructions="Look the figures up, and state one finding.",
    tools=[riders],
    output=Finding,
)
agent = Agent(
    name="editor",
    instructions="Ask the analyst about each service, and report what it finds.",
    tools=[analyst.as_tool(input=Question, read_only=True)],  # Read-only calls run side by side.
    output=Report,
    max_steps=20,  # The analyst's count too.
)


async def main() -> None:
    report = (await agent.run("How did the tram and the ferry do from 2024 to 2025?")).output
    print(report.headline)
    for finding in report.findings:
        print(f"{finding.change_percent:+.0f}% {finding.claim}")


if __name__ == "__main__":
    asyncio.run(main())
