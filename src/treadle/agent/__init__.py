"""The public `Agent`: a stack of plugins, built from arguments, a folder or a file."""

from treadle.agent.agent import Agent

__all__ = ["Agent"]
