"""The process in which probes run. An illegal memory access would ruin the caller's CUDA context for good."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

from .probes import Probe

MODULE = 'mmgvt.analysis.kernel_check'  # it builds blocks, which this package may not import
# As `python -m`, but with the caller's search path alone. The current folder may hold another copy of the package.
_RUN_MODULE = (
    'import sys; sys.path[:] = filter(None, sys.path); '
    'import runpy; runpy.run_module(sys.argv.pop(1), run_name="__main__")'
)
ANSWER = 'mmgvt self-test: '  # begins each line that is meant for the caller, and not some library's output
PASSED, FAILED, INCOMPLETE = 'passed', 'failed', 'incomplete'
SECONDS_FOR_A_PROBE = 480  # nearly all of a probe's time is compiling


class Result(NamedTuple):
    """How a probe ended. INCOMPLETE says nothing of the kernels: the process crashed, was killed, or took too long."""

    status: str
    detail: str  # the errors that were measured, or the cause followed by all that the process printed


class SelfTestProcess:
    """Runs probes on one GPU, one after another. It starts when first needed, and again after a crash."""

    def __init__(self, device_index: int) -> None:
        self._device_index = device_index
        self._process: subprocess.Popen[str] | None = None
        self.is_stopped = self._timed_out = False
        self.has_started_a_probe = False
        self.fatal_error: Result | None = None  # why no further probe can run

    def run(self, probe: Probe) -> Result:
        """Runs one probe, unless there is a `fatal_error`."""
        if self._process is None and not (self.fatal_error or self.is_stopped):
            self._start()
        if self.is_stopped:
            self.fatal_error = Result(INCOMPLETE, 'the self-test was interrupted')
        if self.fatal_error:
            return self.fatal_error
        result = self._exchange(json.dumps(probe) + '\n')
        self.has_started_a_probe = True
        if self._timed_out or self.is_stopped:
            self.fatal_error = result
        return result

    def _start(self) -> None:
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, '-c', _RUN_MODULE, MODULE, f'cuda:{self._device_index}'],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors='replace',
            env={**os.environ, 'PYTHONPATH': search_path},
        )
        ready = self._exchange('')  # it first launches one small kernel, which shows any fault of the machine
        self.fatal_error = None if ready.status == PASSED else ready

    def _time_out(self, process: subprocess.Popen[str]) -> None:
        self._timed_out = True
        process.kill()

    def _exchange(self, request: str) -> Result:
        process, printed = self._process, []
        assert process and process.stdin and process.stdout
        timer = threading.Timer(SECONDS_FOR_A_PROBE, self._time_out, [process])
        timer.start()
        try:
            with suppress(BrokenPipeError):  # its last output says why it has ended
                print(request, end='', file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(ANSWER):
                    return Result(*json.loads(line[len(ANSWER) :]))
                printed.append(line)
            status = process.wait()
        finally:
            timer.cancel()
        self.close()
        cause = f'did not end in {SECONDS_FOR_A_PROBE} s' if self._timed_out else f'crashed with status {status}'
        return Result(INCOMPLETE, f'the self-test {cause}:\n{"".join(printed).strip() or "It printed nothing."}')

    def interrupt(self) -> None:
        """Makes `run` return at once, now and from now on. Another thread may call it."""
        self.is_stopped = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        """Ends the process and waits for that, so that its GPU is free afterwards."""
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
