"""A tool for verl's agent loop. The model is shown the function's name, types and docstring."""

import ast
import operator

from verl.tools.function_tool import function_tool

OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


@function_tool
def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / and brackets, such as (48 + 24) / 2.
    """
    return f"{value_of(ast.parse(str(expression).strip(), mode='eval').body):.15g}"


def value_of(node: ast.expr) -> float:
    """The model wrote the expression, so it is never run as code. verl hands an exception's text back to the model."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return float(number)
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](value_of(operand))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](value_of(left), value_of(right))
    raise ValueError("only numbers, + - * / and brackets are allowed")
