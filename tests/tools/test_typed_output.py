"""An agent's typed output, as the caller and its hooks see it."""

from dataclasses import dataclass

import pytest

from treadle import Agent, ScriptedModel
from treadle.plugins import Completion
from treadle.testing import fake_models


@dataclass
class Ship:
    note: str


@dataclass
class Hold:
    note: str


@pytest.mark.parametrize("meant", [Ship("paid"), Hold("unpaid")])
async def test_the_member_that_was_meant_comes_back(meant):
    with fake_models([meant]):
        assert (await Agent("gpt-5.2", output=Ship | Hold).run("Decide")).output == meant


@pytest.mark.parametrize(
    "said", ["[3]", '{"value": [3]}', '```json\n{"value": [3]}\n```', "```\n[3]"]
)
async def test_a_hook_sees_no_wrapper_and_no_fence(said):
    seen = []
    check = Completion(lambda turn: seen.append(turn.progress.text) is None)
    result = await Agent(ScriptedModel(said), output=list[int], plugins=[check]).run("Count")
    assert (result.output, result.text, seen) == ([3], "[3]", ["[3]"])
