"""Progress bars on standard error."""

from __future__ import annotations

import sys
from operator import length_hint
from typing import Iterable, Iterator, TypeVar

from torch.hub import tqdm  # tqdm's bar, or where that is not installed torch's plainer one

Item = TypeVar('Item')


def track(items: Iterable[Item], title: str) -> Iterator[Item]:
    """Yields the items. If their number is known and not zero, it prints the title and shows a progress bar."""
    if total := length_hint(items):
        print(title, file=sys.stderr)
    with tqdm(total=total, disable=not total) as bar:
        for item in items:
            yield item
            bar.update(1)
