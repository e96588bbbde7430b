"""Taking the first path that does not refuse, and keeping a record of it for `mmgvt.explain`."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Iterator, Mapping, NamedTuple

from .torch_state import is_compiling


class Choice(NamedTuple):
    """The path that `subject` took, and each faster path with its reason for refusing."""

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


def note(subject: str, path: str, refusals: Mapping[str, str]) -> None:
    """Adds a choice to the record, if one is being kept."""
    choices = None if is_compiling() else _record.get()
    if choices is not None:
        choices.append(Choice(subject, path, refusals))


def choose(subject: str, candidates: Mapping[str, str | None], fallback: str = 'torch') -> str:
    """The first of `candidates` whose refusal is None, or else `fallback`."""
    refusals: dict[str, str] = {}
    for path, refusal in candidates.items():
        if refusal is None:
            note(subject, path, refusals)
            return path
        refusals[path] = refusal
    note(subject, fallback, refusals)
    return fallback
