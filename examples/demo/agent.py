"""The agent that scripts/demo runs."""

from treadle import Agent

from .tools import calculator, count_letter, days_between, get_current_time

agent = Agent(
    "local:",
    name="demo",
    instructions="You are a helpful assistant.",
    tools=[calculator, get_current_time, days_between, count_letter],
    max_steps=8,
)
