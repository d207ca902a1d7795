"""The tool."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculator(expression: str) -> str:
    """Works out one operation on two whole numbers."""
    if not (match := re.fullmatch(r"\s*(-?\d{1,30})\s*([-+*/])\s*(-?\d{1,30})\s*", expression)):
        raise ValueError("write two whole numbers and one of + - * /")
    return str(OPERATIONS[match[2]](int(match[1]), int(match[3])))
