"""The agent that scripts/demo runs."""

from treadle import Agent

from .tools import calculator, days_between, roll_die

agent = Agent("local:", name="demo", tools=[calculator, days_between, roll_die], max_steps=8)
