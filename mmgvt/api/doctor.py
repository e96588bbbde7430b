"""`api.doctor`. It must work whatever else is broken, so it imports no toolbox, and torch only if that works."""

from __future__ import annotations

import platform
from importlib.util import find_spec
from typing import Callable, Iterator, Sequence

from ..utils.packages import installed_version
from ..utils.remedies import DISTRIBUTIONS, WHOLE_STACK, core_problem, problem_in_new_process
from ..version import __version__

# Import name: upstream's distribution. `DISTRIBUTIONS` has the maintained fork's.
_UPSTREAM = dict(mmengine='mmengine', mmcv='mmcv', mmdet='mmdet', mmseg='mmsegmentation', mmpretrain='mmpretrain')
_STAND_IN = 'mmgvt-mmcv-stand-in'
_IMPORTS = ('torchvision', 'mmengine.runner', 'mmcv.ops', 'mmdet.models', 'mmseg.models', 'mmpretrain.models', 'timm')
_EXTRAS = ('timm', 'onnx', 'onnxruntime', 'safetensors', 'huggingface_hub', 'tifffile', 'imagecodecs', 'hotcoco')


def known_faults(version: Callable[[str], tuple[int, ...]]) -> Iterator[str]:
    """Yields the bad combinations of packages that their versions alone reveal, each with its remedy."""
    upstream = [name for name in ('mmdet', 'mmsegmentation', 'mmpretrain') if version(name)]
    if version('mmseg') and not (version('mmsegmentation') or version('onedl-mmsegmentation')):
        yield 'PyPI\'s "mmseg" is a word segmenter: pip uninstall mmseg, then pip install mmsegmentation'
    if max(version('mmcv'), version('mmcv-lite')) >= (2, 2) and {'mmdet', 'mmsegmentation'} & set(upstream):
        yield 'Upstream mmdet and mmseg refuse mmcv 2.2: install mmcv 2.1, or the onedl-* forks of the toolboxes'
    if version('mmcv-full'):
        yield 'mmcv-full belongs to OpenMMLab 1.x; mmgvt needs mmcv 2, mmdet 3 and mmseg 1'
    for module, original in _UPSTREAM.items():
        if (version(original) or version(f'{original}-lite')) and version(DISTRIBUTIONS[module]):
            yield f'{original} and {DISTRIBUTIONS[module]} share one folder: uninstall both, then install one'
    if version('mmengine') and version('setuptools') >= (81,):
        yield "Upstream mmengine needs pkg_resources: pip install 'setuptools<81'"
    if () < version('torch') < (2, 3) and version('numpy') >= (2,):
        yield "This torch was built for NumPy 1: pip install 'numpy<2'"


def _version(distribution: str) -> str:
    return '.'.join(map(str, installed_version(distribution)))


def _print_versions() -> None:
    for module, original in _UPSTREAM.items():
        fork = DISTRIBUTIONS[module]
        found = [f'{name} {version}' for name in (original, fork, f'{original}-lite') if (version := _version(name))]
        print(f'  {module:16}{", ".join(found) or f"not installed (pip install {fork}, or upstream {original})"}')
    if version := _version(_STAND_IN):
        print(f'  {"mmcv._ext":16}{_STAND_IN} {version} (a compiled mmcv takes precedence)')
    for name in _EXTRAS:
        print(f'  {name:16}{_version(name) or f"not installed (optional: pip install {name})"}')
    if not find_spec('mmengine'):
        print(f'Training and predicting need OpenMMLab. To get all of it, {WHOLE_STACK}.')


def _import_faults(modules: Sequence[str]) -> list[str]:
    """Returns the errors of importing `modules`. They are tried one by one only if they fail together, to save time."""
    statement = f'import {", ".join(modules)}'
    fault = problem_in_new_process(statement, statement) if modules else None
    if fault and len(modules) > 1:
        return [each for module in modules for each in _import_faults([module])]
    return [fault] if fault else []


def doctor() -> list[str]:
    """Prints what is installed and which backends can run, and returns the problems, each with its remedy."""
    print(f'mmgvt {__version__}, Python {platform.python_version()}')
    _print_versions()
    faults = list(known_faults(installed_version))
    if problem := core_problem():
        faults.append(problem)
    else:
        from .doctor_gpu import report_devices

        installed = [module for module in _IMPORTS if find_spec(module.partition('.')[0])]
        faults += [*_import_faults(installed), *report_devices()]
    for fault in faults:
        print(f'PROBLEM {fault}')
    print(f'{len(faults)} problem(s) found.' if faults else 'No problems found.')
    return faults
