"""Checks on constructor arguments. Each error names the argument and what it may be."""

from __future__ import annotations

from typing import Any, Collection


def integer(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < low or (high is not None and value > high):
        allowed = f'of at least {low}' if high is None else f'from {low} to {high}'
        raise ValueError(f'{name} must be an integer {allowed}, got {value!r}')
    return value


def integers(name: str, values: Any, count: int) -> tuple[int, ...]:
    if not isinstance(values, (list, tuple)) or len(values) != count:
        raise ValueError(f'{name} must be a list of {count} positive integers, got {values!r}')
    return tuple(integer(f'each of {name}', value) for value in values)


def number(name: str, value: Any, low: float, below: float = float('inf')) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not low <= value < below:
        raise ValueError(f'{name} must be a number in [{low}, {below}), got {value!r}')
    return value


def one_of(name: str, value: Any, allowed: Collection) -> Any:
    if value not in tuple(allowed):
        raise ValueError(f'{name} must be one of {", ".join(map(repr, allowed))}; got {value!r}')
    return value


def flag(name: str, value: Any) -> bool:
    return bool(one_of(name, value, (True, False)))
