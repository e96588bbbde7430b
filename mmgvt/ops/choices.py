"""Takes the first path that supports a call, and keeps a record of it for `mmgvt.explain`."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Iterator, Mapping, NamedTuple

from .torch_state import is_compiling


class Choice(NamedTuple):
    """The path that `subject` took. `refusals` maps each faster path to the reason why it could not serve."""

    subject: str
    path: str
    refusals: Mapping[str, str]


_record: ContextVar[list[Choice] | None] = ContextVar('choices', default=None)


@contextmanager
def recording() -> Iterator[list[Choice]]:
    """Yields a list, which receives every choice that this thread makes in the block. So does any outer one."""
    choices: list[Choice] = []
    outer, token = _record.get(), _record.set(choices)
    try:
        yield choices
    finally:
        _record.reset(token)
        if outer is not None:
            outer += choices


def note(subject: str, path: str, reasons: Mapping[str, str]) -> None:
    """Adds a choice to the record, if one is being kept."""
    choices = None if is_compiling() else _record.get()
    if choices is not None:
        choices.append(Choice(subject, path, reasons))


def choose(subject: str, candidates: Mapping[str, str | None], fallback: str = 'torch') -> str:
    """Records and returns the first of `candidates` whose unsupported reason is None, or else `fallback`."""
    reasons: dict[str, str] = {}
    for path, reason in candidates.items():
        if reason is None:
            note(subject, path, reasons)
            return path
        reasons[path] = reason
    note(subject, fallback, reasons)
    return fallback
