"""Turns Ctrl-C and SIGTERM into a request to stop, so that long work can end at a point where it loses nothing."""

from __future__ import annotations

import signal
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Iterator

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
SIGNAL_EXIT_BASE = 128  # plus the signal's number: a shell's exit status


@dataclass
class StopRequest:
    signal: int = 0  # the last that was received


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Notes both signals within the block, in place of their usual effect. A second Ctrl-C does not wait."""
    request = StopRequest()

    def on_signal(number: int, frame: object) -> None:
        if number == request.signal == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                restore.callback(signal.signal, number, signal.signal(number, on_signal) or signal.SIG_DFL)
        yield request
