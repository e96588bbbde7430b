"""`mmgvt doctor`."""

from __future__ import annotations

import argparse
import platform
import subprocess
import sys
from importlib.util import find_spec
from typing import Callable, Iterator

import torch

from ..ops import backends
from ..ops.cpu import library
from ..packages import installed_version
from ..version import __version__

# Import name: (upstream's distribution, the maintained fork's)
_STACK = {
    'mmengine': ('mmengine', 'onedl-mmengine'),
    'mmcv': ('mmcv', 'onedl-mmcv'),
    'mmdet': ('mmdet', 'onedl-mmdetection'),
    'mmseg': ('mmsegmentation', 'onedl-mmsegmentation'),
    'mmpretrain': ('mmpretrain', 'onedl-mmpretrain'),
}
_EXTRAS = ('timm', 'onnx', 'onnxruntime', 'safetensors', 'huggingface_hub', 'tifffile')
_IMPORT_FAULTS = {
    'libGL': 'pip uninstall opencv-python, then pip install --force-reinstall --no-deps opencv-python-headless',
    'mmcv._ext': 'this mmcv has no compiled operators: install the full one, for example from conda-forge',
    'undefined symbol': 'mmcv was compiled for another torch: install both from conda-forge, or rebuild mmcv',
    'ftfy': 'pip install ftfy regex',
    'pkg_resources': "pip install 'setuptools<81'",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def known_faults(version: Callable[[str], tuple[int, ...]]) -> Iterator[str]:
    """Bad combinations that the installed versions alone reveal."""
    upstream = [name for name in ('mmdet', 'mmsegmentation', 'mmpretrain') if version(name)]
    if version('mmseg') and not (version('mmsegmentation') or version('onedl-mmsegmentation')):
        yield 'PyPI\'s "mmseg" is a word segmenter: pip uninstall mmseg, then pip install mmsegmentation'
    if max(version('mmcv'), version('mmcv-lite')) >= (2, 2) and {'mmdet', 'mmsegmentation'} & set(upstream):
        yield 'Upstream mmdet and mmseg refuse mmcv 2.2: install mmcv 2.1, or the onedl-* forks of the toolboxes'
    if version('mmcv-full'):
        yield 'mmcv-full belongs to OpenMMLab 1.x; mmgvt needs mmcv 2, mmdet 3 and mmseg 1'
    for original, fork in _STACK.values():
        if (version(original) or version(f'{original}-lite')) and version(fork):
            yield f'{original} and {fork} share one folder: uninstall both, then install one'
    if version('mmengine') and version('setuptools') >= (81,):
        yield "Upstream mmengine needs pkg_resources: pip install 'setuptools<81'"
    if version('torch') < (2, 3) and version('numpy') >= (2,):
        yield "This torch was built for NumPy 1: pip install 'numpy<2'"


def _import_fault(module: str) -> str | None:
    """In a fresh process, since a broken extension can crash the one that imports it."""
    done = subprocess.run([sys.executable, '-c', f'import {module}'], capture_output=True, text=True)
    if not done.returncode:
        return None
    error = (done.stderr.strip().splitlines() or [f'exit status {done.returncode}'])[-1]
    remedy = next((f' Remedy: {text}' for sign, text in _IMPORT_FAULTS.items() if sign in done.stderr), '')
    return f'import {module} fails: {error}.{remedy}'


def _dotted(distribution: str) -> str:
    return '.'.join(map(str, installed_version(distribution)))


def run(args: argparse.Namespace) -> int:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f'mmgvt {__version__}, Python {platform.python_version()}, torch {torch.__version__}, GPUs: {gpus or "none"}')
    faults, imports = list(known_faults(installed_version)), []
    for module, names in _STACK.items():
        found = [f'{name} {_dotted(name)}' for name in (*names, f'{names[0]}-lite') if installed_version(name)]
        print(f'  {module:16}{", ".join(found) or f"not installed (pip install {names[1]}, or upstream {names[0]})"}')
        if module != 'mmengine' and find_spec(module):
            imports.append(f'{module}.ops' if module == 'mmcv' else f'{module}.models')
    if imports and _import_fault(', '.join(imports)):  # one by one only then, since each takes seconds
        faults += filter(None, map(_import_fault, imports))
    for name in _EXTRAS:
        print(f'  {name:16}{_dotted(name) or f"not installed (optional: pip install {name})"}')
    probe = torch.empty(1, device='cuda' if gpus else 'cpu')
    print(f"Backends on {probe.device.type}; 'auto' takes {backends.choose('auto', probe)!r}:")
    for name in backends.BACKENDS[1:]:
        detail = {'cpu': library.BUILT and library.current.instruction_set, 'natten': "with position='rope'"}.get(name)
        reason = backends.refusal(name, probe, has_bias=False)
        print(f'  {name:16}{f"no: {reason}" if reason else f"yes ({detail})" if detail else "yes"}')
    for fault in faults:
        print(f'PROBLEM {fault}')
    print(f'{len(faults)} problem(s) found.' if faults else 'No problems found.')
    return 1 if faults else 0
