"""Progress bars on standard error."""

from __future__ import annotations

import sys
from typing import Iterator, Protocol, TypeVar

from torch.hub import tqdm  # tqdm's bar, or where that is not installed torch's plainer one

Item = TypeVar('Item', covariant=True)


class Counted(Protocol[Item]):
    """Items whose number is known beforehand."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Item]: ...


def track(items: Counted[Item], title: str) -> Iterator[Item]:
    """Yields the items, under a title and a bar if there are any."""
    if not len(items):
        return
    print(title, file=sys.stderr)
    with tqdm(total=len(items)) as bar:
        for item in items:
            yield item
            bar.update(1)
