"""Runs commands one after another within a deadline, whatever becomes of each, and keeps a report of them as JSON."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import psutil

PASSED, SKIPPED = 'passed', 'skipped'
_LONGEST_LINE = 500


@dataclass
class Step:
    """A command, and its claim on the time.

    Attributes:
        seconds: The time that earlier steps must leave to it. It may also use whatever they did not.
        is_optional: No time is kept for it, and it is skipped if less than `seconds` is left.
        figures: Reads the step's results from its output or its files. It is also called after a failure.
        kept_lines: How much of the output's end goes into the report.
    """

    name: str
    command: Sequence[object]
    seconds: float
    is_optional: bool = False
    figures: Callable[[str], dict[str, Any]] | None = None
    kept_lines: int = 80


def _kill_with_descendants(process: subprocess.Popen) -> None:
    """Kills by ancestry, since torchrun's workers leave its process group. One that survived would hold the GPU."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Report:
    """Runs steps in `folder` with `environment`, and rewrites the file `path` before and after each."""

    def __init__(self, path: Path, folder: Path, environment: Mapping[str, str]) -> None:
        self.path, self._folder, self._environment = path, folder, environment
        self._start, self._date = time.monotonic(), time.strftime('%Y-%m-%d %H:%M:%S %z')
        self.steps: dict[str, dict[str, Any]] = {}

    def elapsed(self) -> float:
        """Returns the seconds since the report began."""
        return time.monotonic() - self._start

    def run_all(self, steps: Sequence[Step], deadline: float) -> None:
        """Runs the steps so that the last ends within `deadline` seconds of the report's start."""
        self.steps.update({step.name: dict(status='not started') for step in steps})
        for index, step in enumerate(steps):
            left = deadline - self.elapsed()
            later = sum(each.seconds for each in steps[index + 1 :] if not each.is_optional)
            # If there is not enough for every claim, each step gets its share of what there is.
            limit = (
                left - later if step.is_optional else max(left - later, left * step.seconds / (step.seconds + later))
            )
            if limit <= 0 or (step.is_optional and limit < step.seconds):
                self._record(step, status=SKIPPED if step.is_optional else 'no time left')
            else:
                self.run(step, limit)

    def run(self, step: Step, limit: float) -> dict[str, Any]:
        """Runs one step for at most `limit` seconds, and returns its entry in the report."""
        command, start = list(map(str, step.command)), time.monotonic()
        self._record(step, status='running', limit_seconds=round(limit), command=command)
        status, output = self._execute(command, limit)
        try:
            figures = step.figures(output) if step.figures else {}
        except Exception as error:  # a step that failed may leave any kind of half-written result
            figures = dict(unreadable=repr(error))
            status = 'gave no results' if status == PASSED else status
        tail = [line[:_LONGEST_LINE] for line in output.splitlines()[-step.kept_lines :]]
        self._record(step, status=status, seconds=round(time.monotonic() - start, 1), figures=figures, output=tail)
        return self.steps[step.name]

    def _execute(self, command: list[str], limit: float) -> tuple[str, str]:
        with tempfile.TemporaryFile() as log:  # not a pipe, which a stray child could keep open
            streams: dict[str, Any] = dict(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            try:
                process = subprocess.Popen(command, cwd=self._folder, env=self._environment, **streams)
            except OSError as error:
                return 'could not start', str(error)
            try:
                code = process.wait(limit)
                status = f'failed with exit status {code}' if code else PASSED
            except subprocess.TimeoutExpired:
                status = 'timed out'
            finally:
                if process.poll() is None:
                    _kill_with_descendants(process)
            log.seek(0)
            return status, log.read().decode(errors='replace')

    def _record(self, step: Step, **entry: Any) -> None:
        self.steps.setdefault(step.name, {}).update(entry)
        partial = self.path.with_name(f'.{self.path.name}.{os.getpid()}')
        partial.write_text(json.dumps(dict(date=self._date, seconds=round(self.elapsed()), steps=self.steps), indent=1))
        partial.replace(self.path)
        figures = entry.get('figures', {}).items()
        brief = ''.join(f'; {name} {value}' for name, value in figures if isinstance(value, (str, int, float)))
        print(f'[{self.elapsed():4.0f} s] {step.name}: {entry["status"]}{brief}', flush=True)
