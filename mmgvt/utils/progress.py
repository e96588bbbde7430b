"""Progress bars on standard error."""

from __future__ import annotations

import sys
from operator import length_hint
from typing import Iterable, Iterator, TypeVar

from .packages import can_import

Item = TypeVar('Item')


def track(items: Iterable[Item], title: str) -> Iterator[Item]:
    """Yields the items. If their number is known and not zero, it prints the title and shows a progress bar."""
    if total := length_hint(items):
        print(title, file=sys.stderr)
    # torch's bar is plainer, and not worth importing torch for
    module = sys.modules['tqdm'] if total and can_import('tqdm') else sys.modules.get('torch.hub')
    if not total or module is None:
        yield from items
        return
    with module.tqdm(total=total) as bar:
        for item in items:
            yield item
            bar.update(1)
