"""Checks of constructor arguments. Each returns the value, or raises an error that says what it may be."""

from __future__ import annotations

from typing import Collection, TypeVar

Choice = TypeVar('Choice')


def integer(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    """Requires an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < low or (high is not None and value > high):
        allowed = f'of at least {low}' if high is None else f'from {low} to {high}'
        raise ValueError(f'{name} must be an integer {allowed}, got {value!r}')
    return value


def integers(name: str, values: object, count: int, high: int | None = None) -> tuple[int, ...]:
    """Requires a list of `count` positive integers, and returns it as a tuple."""
    if not isinstance(values, (list, tuple)) or len(values) != count:
        raise ValueError(f'{name} must be a list of {count} positive integers, got {values!r}')
    return tuple(integer(f'each of {name}', value, 1, high) for value in values)


def number(name: str, value: object, low: float, below: float = float('inf')) -> float:
    """Requires a number from `low` up to, but not including, `below`."""
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not low <= value < below:
        raise ValueError(f'{name} must be a number in [{low}, {below}), got {value!r}')
    return value


def one_of(name: str, value: object, allowed: Collection[Choice]) -> Choice:
    for choice in allowed:
        if choice == value:
            return choice
    raise ValueError(f'{name} must be one of {", ".join(map(repr, allowed))}; got {value!r}')


def flag(name: str, value: object) -> bool:
    return one_of(name, value, (True, False))
