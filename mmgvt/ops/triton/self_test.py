"""The self-test that stands between `backend='auto'` and the GPU kernels.

A kernel variant runs only after its probe has passed on that kind of GPU. A probe that passed or failed is remembered
in torch's cache folder, under everything that its result depends on. One that did not complete is tried again by the
next process.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Sequence

import torch
from filelock import FileLock, Timeout

from ...utils.files import atomic
from ...utils.packages import installed_version
from ..torch_state import assume_constant_result
from .probes import Probe
from .self_test_process import FAILED, INCOMPLETE, PASSED, Result, SelfTestProcess

Results = Dict[Probe, Result]

HALF_PRECISION = (torch.float16, torch.bfloat16)
OLDEST_TRITON, NEWEST_TRITON = (3, 4), (3, 9)  # the kernels have been compiled with these and each one between
OLDEST_CAPABILITY = (8, 0)
FALLBACK = 'GVT runs without its fused GPU kernels, and so several times more slowly'
_MAX_PROCESSES, _CORES_PER_PROCESS = 4, 2  # on one GPU
_SECONDS_TO_WAIT = 1  # for another process's probe, before trying the other probes again
_ATTEMPTS = 2  # at a probe that does not complete, by all the ranks that are waiting for it
_DRIVER_VERSION = Path('/proc/driver/nvidia/version')
_PACKAGE = Path(__file__).parents[2]
_TESTED_SOURCES = ('ops', 'layers', 'blocks', 'fusion', 'analysis')  # the kernels, their eager forms, and the probes

_results: dict[tuple[int, Probe], Result] = {}  # by the GPU's index
_fatal_errors: dict[int, Result] = {}  # why this process cannot run any probe on a GPU
_reported: set[str] = set()  # the causes of fallbacks that the user has been told of
_logger = logging.getLogger('mmgvt')


@lru_cache(maxsize=None)
def triton_version_problem() -> str | None:
    """Returns why the installed Triton cannot be trusted with the kernels, or None."""
    version = (installed_version('triton') or installed_version('pytorch-triton'))[:2]
    if OLDEST_TRITON <= version <= NEWEST_TRITON:
        return None
    oldest, newest, found = ('.'.join(map(str, each)) for each in (OLDEST_TRITON, NEWEST_TRITON, version))
    return f'they need Triton {oldest} to {newest}, which torch brings from 2.8 on, and this has {found or "none"}'


def unsupported_reason(device_index: int, dtype: torch.dtype) -> str | None:
    """Returns why the kernels are not even tried on this GPU in this precision, or None."""
    if dtype not in HALF_PRECISION:
        return f'they compute in half precision, and this is {dtype}: use --amp or autocast'
    if torch.version.hip:
        return 'they are written for NVIDIA GPUs'
    if torch.cuda.get_device_capability(device_index) < OLDEST_CAPABILITY:
        return 'they need a GPU of compute capability 8.0 or later'
    return triton_version_problem()


# The cache


@lru_cache(maxsize=None)
def _software() -> str:
    driver = _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else ''
    versions = torch.__version__, torch.version.cuda, installed_version('triton'), installed_version('pytorch-triton')
    digest = hashlib.sha256(repr((driver, versions, os.environ.get('TRITON_INTERPRET'))).encode())
    for source in sorted(path for folder in _TESTED_SOURCES for path in (_PACKAGE / folder).rglob('*.py')):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _cache_file(device_index: int, probe: Probe) -> Path:
    key = hashlib.sha256(json.dumps([torch.cuda.get_device_name(device_index), _software(), probe]).encode())
    return Path(torch.hub.get_dir(), 'mmgvt', 'self-test', f'{key.hexdigest()[:24]}.json')


def _cached(path: Path) -> Result | None:
    try:
        return Result(*json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):  # not there, or damaged
        return None


@contextmanager
def _claim(path: Path, wait: bool) -> Iterator[bool]:
    """Locks the probe of this cache file against other ranks, and yields whether that succeeded."""
    with ExitStack() as held:
        is_claimed = True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix('.lock'), timeout=_SECONDS_TO_WAIT if wait else 0))
        except Timeout:
            is_claimed = False
        except (OSError, NotImplementedError):  # a cache that is read-only, or has no locks, only costs time
            pass
        yield is_claimed


def forget(probes: Iterable[Probe], device_index: int) -> None:
    """Makes `run` test these probes afresh."""
    _fatal_errors.pop(device_index, None)
    for probe in probes:
        _results.pop((device_index, probe), None)
        with suppress(OSError):
            _cache_file(device_index, probe).unlink()


# Running


def _run_unclaimed(files: dict[Probe, Path], process: SelfTestProcess, results: Results, since: float) -> None:
    """Runs the probes that nobody else has claimed, and then waits for the others. So ranks share the work."""
    with closing(process):
        wait = False
        while len(results) < len(files):
            for probe, path in files.items():
                if process.fatal_error or process.is_stopped:
                    return
                if probe not in results:
                    with _claim(path, wait) as is_claimed:
                        if is_claimed and probe not in results:
                            _resolve_probe(probe, path, process, results, since)
            wait = True


def _store(path: Path, content: object) -> None:
    with suppress(OSError), atomic(path) as partial:
        partial.write_text(json.dumps(content))


def _attempts(path: Path, since: float) -> list[Any]:
    """Returns the time and the result of each attempt that did not complete. Those of earlier runs do not count."""
    try:
        return [attempt for attempt in json.loads(path.read_text()) if attempt[0] >= since]
    except (OSError, ValueError, TypeError):
        return []


def _resolve_probe(probe: Probe, path: Path, process: SelfTestProcess, results: Results, since: float) -> None:
    """Finds a probe's result, unless this process meets a fatal error which another process might not."""
    attempts_file = path.with_suffix('.attempts')
    attempts = _attempts(attempts_file, since)
    known = _cached(path) or (Result(*attempts[-1][1]) if len(attempts) >= _ATTEMPTS else None)
    if known:
        results[probe] = known
        return
    result = process.run(probe)
    if result.status != INCOMPLETE:
        _store(path, result)
    elif process.has_started_a_probe and not process.is_stopped:
        _store(attempts_file, [*attempts, (time.time(), result)])
    if result.status != INCOMPLETE or not process.fatal_error:
        results[probe] = result
        print(f'mmgvt: {probe}: {result.status}', file=sys.stderr, flush=True)


def _process_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    return max(1, min(_MAX_PROCESSES, cores // _CORES_PER_PROCESS // int(os.environ.get('LOCAL_WORLD_SIZE', 1))))


def _test(files: dict[Probe, Path], device_index: int) -> Results:
    """Runs the probes in a few processes at once, since each spends its time compiling."""
    if device_index in _fatal_errors:
        return dict.fromkeys(files, _fatal_errors[device_index])
    if os.environ.get('LOCAL_RANK', '0') == '0':
        notice = f'mmgvt: compiling and testing the GPU kernels in {len(files)} probe(s), once for this kind of GPU.'
        print(notice, file=sys.stderr, flush=True)
    processes = [SelfTestProcess(device_index) for _ in range(min(len(files), _process_count()))]
    results: Results = {}
    since = time.time()
    with ThreadPoolExecutor(len(processes)) as threads:
        try:
            list(threads.map(lambda process: _run_unclaimed(files, process, results, since), processes))
        finally:  # after Ctrl-C too
            for process in processes:
                process.interrupt()
    if fatal_error := len(results) < len(files) and processes[0].fatal_error:
        _fatal_errors[device_index] = fatal_error
        return {probe: results.get(probe, fatal_error) for probe in files}
    return results


def run(probes: Iterable[Probe], device_index: int) -> Results:
    """Returns each probe's result on this GPU, and runs those that have none yet. It creates no CUDA context.

    A probe that did not complete in this process is not run again, but takes any result that another has cached since.
    """
    probes, untested = list(probes), {}
    for probe in probes:
        known = _results.get((device_index, probe))
        if known is None or known.status == INCOMPLETE:
            path = _cache_file(device_index, probe)
            if cached := _cached(path):
                _results[device_index, probe] = cached
            elif known is None:
                untested[probe] = path
    if untested:
        _results.update({(device_index, probe): result for probe, result in _test(untested, device_index).items()})
    return {probe: _results[device_index, probe] for probe in probes}


def run_supported(probes: Iterable[Probe], device_index: int) -> Results:
    """Runs the probes as `run` does, but for those of a precision or a GPU for which the kernels are not even tried.

    It also runs the fallbacks of those that do not pass, which the model would ask for in its first step.
    """
    supported = [probe for probe in probes if not unsupported_reason(device_index, getattr(torch, probe.dtype))]
    results = run(supported, device_index)
    run([other for probe in results if results[probe].status != PASSED for other in probe.fallbacks()], device_index)
    return results


# Telling the user


def problems(results: Results) -> list[str]:
    """Returns a text for each cause that kept probes from passing, with the whole of its error."""
    by_cause: dict[Result, list[Probe]] = {}
    for probe, result in results.items():
        if result.status != PASSED:
            by_cause.setdefault(result, []).append(probe)
    texts = []
    for (status, detail), (first, *others) in by_cause.items():
        subject = f'in the probe "{first}"' + (f' and {len(others)} more' if others else '')
        advice = '`mmgvt doctor` tests it afresh.' if status == FAILED else 'The next run tries again.'
        texts.append(f'{subject}, {detail}\n{advice}')
    return texts


def _warn_of_fallback(cause: str, text: str) -> None:
    if cause not in _reported:
        _reported.add(cause)
        _logger.warning(f'{FALLBACK}: {text}')


def mark_as_reported(causes: Iterable[str]) -> None:
    """Suppresses the warnings about these reasons or results' details, which a log has already."""
    _reported.update(causes)


def expect_float32(device: torch.device) -> None:
    """Suppresses the warning that advises --amp, for work that needs float32 whatever the run's precision."""
    if device.type == 'cuda':
        mark_as_reported([str(unsupported_reason(device.index, torch.float32))])


@assume_constant_result
def warn_if_unsupported(device_index: int, dtype: torch.dtype) -> str | None:
    """Returns `unsupported_reason`, and logs it as a warning the first time."""
    reason = unsupported_reason(device_index, dtype)
    if reason:
        _warn_of_fallback(reason, reason)
    return reason


@assume_constant_result
def _failure(device_index: int, *fields: object) -> str | None:
    probe = Probe.from_json(fields)
    result = _results.get((device_index, probe)) or run([probe], device_index)[probe]
    if result.status == PASSED:
        return None
    _warn_of_fallback(result.detail, *problems({probe: result}))
    return f'the self-test {"failed" if result.status == FAILED else "did not complete"} for {probe}'


def failure(probes: Sequence[Probe], device_index: int) -> str | None:
    """Returns why the variants of these probes may not run, or None. It runs any probe that is new, and warns once."""
    for probe in probes:
        reason = _failure(device_index, *probe)
        if reason:
            return reason
    return None
