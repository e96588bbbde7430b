"""Keeping a run's terminal short. The log file has everything, and so has the terminal with log_level='DEBUG'."""

from __future__ import annotations

import logging
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Iterator, Mapping

from mmengine.logging import MMLogger

# mmengine logs these among messages that matter, and has no setting to turn them off.
_NOISE = ('Exp name:', 'The prefix is not set in metric class', '"FileClient" will be', '"HardDiskBackend" is')


def _terminal_handlers(logger: logging.Logger) -> list[logging.StreamHandler]:
    return [each for each in logger.handlers if type(each) is logging.StreamHandler and each.level > logging.DEBUG]


def hide_noise(logger: logging.Logger) -> None:
    """Keeps a few routine messages of mmengine off the terminal."""
    for handler in _terminal_handlers(logger):
        handler.addFilter(lambda record: not str(record.msg).startswith(_NOISE))


@contextmanager
def log_file_only(logger: logging.Logger | None = None) -> Iterator[None]:
    """Keeps all but warnings and errors off the terminal, for the length of a block."""
    with ExitStack() as restore:
        for handler in _terminal_handlers(logger or MMLogger.get_current_instance()):
            restore.callback(handler.setLevel, handler.level)
            handler.setLevel(max(logging.WARNING, handler.level))
        yield


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Sends what is printed or logged to standard error, for the length of a block."""
    with ExitStack() as restore:
        for handler in _terminal_handlers(MMLogger.get_current_instance()):
            restore.callback(setattr, handler, 'stream', handler.stream)
            handler.stream = sys.stderr
        restore.enter_context(redirect_stdout(sys.stderr))
        yield


def table(rows: Mapping[str, str]) -> str:
    """Formats titles and texts as indented lines, to follow the first line of a log message."""
    return ''.join(f'\n  {title:9}{text}' for title, text in rows.items())


def scores_in_a_line(scores: Mapping[str, float]) -> str:
    """Formats scores as in 'box AP 41.2, mask AP 37.0'."""
    return ', '.join(f'{title} {value:.1f}' for title, value in scores.items())
