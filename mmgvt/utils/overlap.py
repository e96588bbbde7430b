"""Reading ahead of the main thread's work and writing behind it, each on a thread of its own."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Callable, Generator, Iterable, Iterator, TypeVar

Item = TypeVar('Item')
Job = Callable[[], object]
_END: Any = object()


def read_ahead(items: Iterable[Item]) -> Generator[Item, None, None]:
    """Yields the items, while a thread makes the next one. An error in making an item is raised in its place."""
    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, source, _END)
        while (item := coming.result()) is not _END:
            coming = thread.submit(next, source, _END)
            yield item


@contextmanager
def writing_behind() -> Iterator[Callable[[Job], None]]:
    """Yields a function that waits for the last job, raises any error of it, and starts another on a thread.

    The block ends only when the last job has.
    """
    with ThreadPoolExecutor(1) as thread:
        last: Future[object] = thread.submit(object)

        def start(job: Job) -> None:
            nonlocal last
            last.result()
            last = thread.submit(job)

        yield start
        last.result()
