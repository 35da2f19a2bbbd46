"""The agent that scripts/demo runs."""

from treadle import Agent, Message, Text, ToolCall, ToolResult

from .tools import calculator, days_between, roll_die

# A small model follows an example far better than a rule. Without one, it often guesses at sums.
EXAMPLE = [
    Message("user", "What is 17 squared?"),
    Message("assistant", (ToolCall("example", "calculator", {"expression": "17 ** 2"}),)),
    Message("tool", (ToolResult("example", "calculator", (Text("289"),)),)),
    Message("assistant", "17 squared is 289."),
]

agent = Agent(
    "local:",
    name="demo",
    instructions=[
        "You are a helpful assistant. Never calculate by yourself: call a function.",
        EXAMPLE,
    ],
    tools=[calculator, days_between, roll_die],
    max_steps=8,
)
