"""Prompts as components, and single requests made from them."""

from treadle.prompts.calls import call, call_text, stream_text
from treadle.prompts.components import Node, Prompt, System, UseSkillTool
from treadle.prompts.inline import InlineTool, Param
from treadle.prompts.render import Rendered, render
from treadle.prompts.skills import Skill, load_skills

__all__ = [
    "InlineTool",
    "Node",
    "Param",
    "Prompt",
    "Rendered",
    "Skill",
    "System",
    "UseSkillTool",
    "call",
    "call_text",
    "load_skills",
    "render",
    "stream_text",
]
