"""Workflows: turns that plain async Python drives, in place of a model."""

from treadle.workflows.flow import Flow
from treadle.workflows.workflow import Problem, Workflow

__all__ = ["Flow", "Problem", "Workflow"]
