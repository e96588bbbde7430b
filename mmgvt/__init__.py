"""The Group Vision Transformer. Importing it registers the backbone with mmengine and timm, where installed.

It imports even without a working torch, so that the `mmgvt` command can say what to install.
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING

from .utils.packages import can_import, installed_version
from .utils.remedies import core_problem, import_problem
from .version import __version__

if TYPE_CHECKING:
    from .mm.backbone import GVTBackbone as GVTBackbone
    from .mm.predictor import Predictor as Predictor

__all__ = ['GVT', '__version__', 'blocks', 'explain', 'load_weights', 'ops']

_OLDEST_TIMM = (1, 0, 8)
_NEED_MMENGINE = {'GVTBackbone': '.mm.backbone', 'Predictor': '.mm.predictor'}  # name: its module


def _register_with_mmengine() -> None:
    try:
        for module in '.mm', '.pretrain.hook', '.pretrain.convert.hook':
            import_module(module, __name__)
    except Exception as error:
        problem = import_problem(error)
        if problem is None:
            raise
        warnings.warn(f'mmgvt is not registered with mmengine, because {problem}', stacklevel=1)


if not core_problem():
    from . import blocks, ops
    from .network import GVT, explain
    from .weights import load_weights

    # A package that is installed but broken has no registry to join, and must not stop `mmgvt doctor` from saying so.
    if can_import('mmengine.runner'):
        _register_with_mmengine()
    if installed_version('timm') >= _OLDEST_TIMM and can_import('timm'):
        import_module('.timm_models', __name__)


def __getattr__(name: str) -> type:
    if name in (*__all__, *_NEED_MMENGINE) and (problem := core_problem()):
        raise ImportError(problem)
    if name not in _NEED_MMENGINE:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    try:
        return getattr(import_module(_NEED_MMENGINE[name], __name__), name)
    except Exception as error:
        if problem := import_problem(error):
            raise ImportError(problem) from error
        raise
