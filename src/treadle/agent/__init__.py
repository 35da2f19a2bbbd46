"""The public `Agent`: a stack of plugins, built from arguments, a folder or a file."""

from treadle.agent.agent import Agent
from treadle.agent.loading import load_agent

__all__ = ["Agent", "load_agent"]
