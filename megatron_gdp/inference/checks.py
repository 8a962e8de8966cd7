"""Checks of a caller's plain values. Each returns the value as a built-in type, or raises an error that names it."""

import numbers
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

MAX_TEMPERATURE = 1e6


def refusal(name: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{name} is {reprlib.repr(value)}; expected {expected}")


def integer(name: str, value: object, lowest: int, highest: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise refusal(name, value, f"an integer from {lowest} to {'2**63 - 1' if highest == 2**63 - 1 else highest}")
    return int(value)


def number(name: str, value: Any, lowest: float, highest: float) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and lowest <= value <= highest):
        raise refusal(name, value, f"a number from {lowest:g} to {highest:g}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refusal(name, value, "True or False")
    return value


def items(name: str, values: Any, expected: str) -> list[Any]:
    """The items of a list, a tensor or another ordered collection."""
    plain = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(plain, str | Mapping | Set) or not isinstance(plain, Iterable):
        raise refusal(name, values, expected)
    return list(plain)


def token_ids(name: str, values: object, vocab_size: int) -> list[int]:
    ids = items(name, values, "a list of token ids")
    if all(type(token) is int and 0 <= token < vocab_size for token in ids):
        return ids
    return [integer(f"the token id {name}[{index}]", token, 0, vocab_size - 1) for index, token in enumerate(ids)]
