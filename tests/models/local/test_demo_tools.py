import pytest

from examples.demo.tools import calculator
from treadle import ToolError


@pytest.mark.parametrize(
    ("expression", "value"),
    [(" 2^10 - 24", 1000), ("0.1 + 0.2", 0.3), ("-sqrt(16) * (1 + 2)", -12), ("7 // 2 % 2", 1)],
)
def test_the_calculator_does_arithmetic(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression", ["1 / 0", "9**9**9", "(-1) ** 0.5", "open('x')", "'a' * 9", "2 +", "1+" * 5000]
)
def test_the_calculator_refuses_the_rest(expression):
    with pytest.raises(ToolError):
        calculator(expression)
