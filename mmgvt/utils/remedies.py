"""Says what to install when another package is missing or broken, for `mmgvt doctor` and every other command.

Importing this file imports no other package, since it must work when they do not.
"""

from __future__ import annotations

import re
import subprocess
import sys
import traceback
from functools import lru_cache
from importlib import import_module

WHOLE_STACK = 'run `pip install -r requirements.txt` in a clone of mmgvt, in an empty virtual environment'

# Import name: the distribution to install
DISTRIBUTIONS = {
    **{name: name for name in ('torch', 'torchvision', 'numpy', 'matplotlib', 'pycocotools', 'timm')},
    **{name: name for name in ('onnx', 'onnxruntime', 'onnxscript', 'simplejpeg', 'tifffile', 'imagecodecs', 'av')},
    'PIL': 'pillow',
    'yaml': 'pyyaml',
    'cv2': 'opencv-python-headless',
    'mmengine': 'onedl-mmengine',
    'mmcv': 'onedl-mmcv',
    'mmdet': 'onedl-mmdetection',
    'mmseg': 'onedl-mmsegmentation',
    'mmpretrain': 'onedl-mmpretrain',
}
_STAND_IN = 'run `pip install ./mmcv_stand_in` in a clone of mmgvt'
_REPLACE_MMCV = f'uninstall it, pip install onedl-mmcv (or mmcv-lite, for the upstream toolboxes), and {_STAND_IN}'
_REINSTALL_OPENCV = 'pip install --force-reinstall --no-deps opencv-python-headless'
# Part of an error's text: the remedy. The first match is taken.
_KNOWN_ERRORS = {
    'libGL': f'pip uninstall opencv-python, then {_REINSTALL_OPENCV}',
    "'mmcv._ext'": f'this mmcv has no compiled operators: {_STAND_IN}, or install a compiled mmcv',
    'mmcv/_ext.cpython': f'mmcv was compiled for another torch: rebuild it, or {_REPLACE_MMCV}',
    'implementation for device': f'this mmcv was compiled without GPU operators: rebuild it, or {_REPLACE_MMCV}',
    'no kernel image': 'torch or mmcv was compiled for other GPUs: install a build that supports this one',
    'torchvision::': "torchvision does not match torch: install the pair that PyTorch's install page gives",
    'is used but incompatible': 'install mmcv 2.1 for the upstream toolboxes, or take their onedl-* forks',
    "module 'cv2' has no": f'OpenCV is broken: {_REINSTALL_OPENCV}',
    'ftfy': 'pip install ftfy regex',
    'pkg_resources': "pip install 'setuptools<81'",
}


def _known_remedy(error_text: str) -> str | None:
    return next((remedy for words, remedy in _KNOWN_ERRORS.items() if words in error_text), None)


def import_problem(error: BaseException) -> str | None:
    """Returns what to install, if `error` came from importing one of the packages in `DISTRIBUTIONS`.

    A broken package raises errors of any kind, so the traceback decides. None means that the cause lies elsewhere,
    such as in the user's own module, or in a call to a package that had imported well.
    """
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing in DISTRIBUTIONS:
        return f'{missing} is not installed. Remedy: pip install {DISTRIBUTIONS[missing]}, or {WHOLE_STACK}'
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == '<module>']
    modules = [frame.f_globals.get('__name__', '') for frame in frames]
    if isinstance(error, ImportError) and error.name:
        modules.append(error.name)
    packages = [name for name in (module.partition('.')[0] for module in modules) if name in DISTRIBUTIONS]
    if not packages:
        return None
    package, cause = packages[-1], f'{type(error).__name__}: {str(error).strip()}'
    remedy = _known_remedy(cause) or f'install {package} again, or {WHOLE_STACK}'
    return f'{package} cannot be imported ({cause}). Remedy: {remedy}'


@lru_cache(maxsize=None)  # a second attempt to import a broken torch gives another error, which hides the cause
def core_problem() -> str | None:
    """Imports torch and NumPy, which every model needs, and returns what to install if one is missing or unfit."""
    try:
        version = import_module('torch').__version__
        import_module('numpy')
    except Exception as error:
        return import_problem(error) or f'torch cannot be imported ({error}). Remedy: {WHOLE_STACK}'
    if tuple(map(int, re.findall(r'\d+', version)[:2])) < (2, 1):
        return f"torch {version} is too old. Remedy: pip install 'torch>=2.1', or {WHOLE_STACK}"
    return None


def problem_in_new_process(code: str, name: str) -> str | None:
    """Runs `code` in a new Python, which a broken extension may crash. Returns its error and any remedy, or None."""
    done = subprocess.run([sys.executable, '-c', code], capture_output=True, text=True)
    if not done.returncode:
        return None
    error = (done.stderr.strip().splitlines() or [f'exit status {done.returncode}'])[-1]
    remedy = _known_remedy(error)
    return f'{name} fails: {error}.' + (f' Remedy: {remedy}' if remedy else '')
