"""The settings of a rehearsal, in which a process and all the Python processes under it see pretended GPUs."""

from __future__ import annotations

import atexit
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

_VARIABLE = 'MMGVT_PRETENDED_GPUS'
_STARTUP = Path(__file__).with_name('startup')
_until_exit = ExitStack()


class Rehearsal(NamedTuple):
    """The pretended machine. `Runtime` describes `record` and `locks`."""

    gpus: int = 1
    self_test: str = 'run'  # or 'passed' or 'failed', to assume that result
    record: str | None = None
    locks: str | None = None

    @classmethod
    def inherited(cls) -> Rehearsal:
        """Returns the settings that a parent process exported."""
        return cls(**json.loads(os.environ[_VARIABLE]))

    def export(self) -> None:
        """Sets the environment, so that each Python process started from now on calls `start` before its own code."""
        os.environ[_VARIABLE], os.environ['TRITON_INTERPRET'] = json.dumps(self._asdict()), '1'
        os.environ['CUDA_VISIBLE_DEVICES'] = '-1'  # before any import can ask the driver
        os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get('PYTHONPATH')]))
        sys.path.insert(0, str(_STARTUP))  # the self-test's process is given this list as its PYTHONPATH

    def start(self) -> None:
        """Gives this process the pretended GPUs until it ends. Triton must be imported only after `export`."""
        from . import interpreter, nccl
        from .pretend import pretending
        from .recording import RecordingGPU
        from .runtime import Runtime

        paths = (Path(path) if path else None for path in (self.record, self.locks))
        _until_exit.enter_context(pretending(RecordingGPU(Runtime(self.gpus, (9, 0), *paths))))
        _until_exit.enter_context(nccl.served_by_gloo())
        atexit.register(_until_exit.close)
        interpreter.speed_up()
        if self.self_test != 'run':
            from .self_test import assume_self_test_passed

            assume_self_test_passed(self.self_test == 'passed', log=True)
