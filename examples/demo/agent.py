"""The agent that scripts/demo runs."""

from treadle import Agent

from .tools import calculator, days_between, roll_die

agent = Agent(
    "local:",
    name="demo",
    instructions="You are a helpful assistant. Never calculate by yourself: call a function.",
    tools=[calculator, days_between, roll_die],
    max_steps=8,
)
