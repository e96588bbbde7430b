"""Keeping off the terminal what pycocotools and the toolboxes print at each start, and no user of ours can act on."""

from __future__ import annotations

import re
import sys
from contextlib import contextmanager, redirect_stdout
from typing import Iterator, TextIO, cast

_CHATTER = re.compile(
    r'loading annotations into memory|creating index|index created|Loading and preparing results|(Done|DONE) \(t='
    r'|Could not import OneDL|[^\n]* Line NMS is not compiled'  # the last is of a lane detector
)


class _WithoutChatter:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._was_chatter = stream, False

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        ends_chatter, self._was_chatter = self._was_chatter and text == '\n', bool(_CHATTER.match(text))
        return len(text) if ends_chatter or self._was_chatter else self._stream.write(text)


@contextmanager
def without_chatter() -> Iterator[None]:
    """Filters standard output for the length of a block, or of each call of a function that it decorates."""
    with redirect_stdout(cast(TextIO, _WithoutChatter(sys.stdout))):
        yield
