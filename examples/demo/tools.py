"""A few ordinary functions. Their signatures and docstrings are all that makes them tools."""

import ast
import math
import operator
import random
from datetime import date

from treadle import ToolError

MAX_DIGITS = 1000
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS = {"sqrt": math.sqrt, "abs": abs, "log": math.log, "sin": math.sin, "cos": math.cos}


def calculator(expression: str) -> int | float:
    """Work out a sum: plus, minus, times, divided by, percent, power or square root.

    Args:
        expression: Such as (2 + 3) * 4 / sqrt(9)
    """
    try:
        value = _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
        return value if isinstance(value, int) else float(f"{value:.15g}")
    except (SyntaxError, ArithmeticError, ValueError, TypeError, RecursionError) as error:
        raise ToolError(f"Cannot calculate {expression!r}: {error}") from error


def days_between(start: date, end: date) -> int:
    """Count how many days there are between two dates."""
    return abs((end - start).days)


def roll_die(sides: int = 6) -> int:
    """Roll a die."""
    if sides < 1:
        raise ToolError("A die has at least one side.")
    return random.randint(1, sides)


def _evaluate(node: ast.expr) -> int | float:
    """Walk the syntax tree, since `eval` would run whatever the model wrote."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name("pi"):
            return math.pi
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            a, b = _evaluate(left), _evaluate(right)
            if isinstance(sign, ast.Pow) and a and b * math.log10(abs(a)) > MAX_DIGITS:
                raise OverflowError("the result is too large")
            value = OPERATORS[type(sign)](a, b)
            if isinstance(value, complex) or not abs(value) < 10**MAX_DIGITS:
                raise OverflowError("the result is too large, or not a real number")
            return value
        case ast.Call(ast.Name(name), [argument], []) if name in FUNCTIONS:
            return FUNCTIONS[name](_evaluate(argument))
    raise ValueError(f"use only plain numbers, + - * / ** %, pi and {', '.join(FUNCTIONS)}")
