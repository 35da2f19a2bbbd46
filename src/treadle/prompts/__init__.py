"""Prompts as components, and single requests made from them."""

from treadle.prompts.components import Node, Prompt, System, UseSkillTool
from treadle.prompts.render import Rendered, render
from treadle.prompts.skills import Skill, load_skills

__all__ = ["Node", "Prompt", "Rendered", "Skill", "System", "UseSkillTool", "load_skills", "render"]
