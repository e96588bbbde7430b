"""The Group Vision Transformer. Importing it registers the backbone with mmengine and timm, where installed.

It imports even without a working torch, so that the `mmgvt` command can say what to install.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import registration
from .utils.remedies import core_problem, import_problem
from .version import __version__

if TYPE_CHECKING:
    from . import blocks, ops
    from .acceleration import accelerate
    from .mm.backbone import GVTBackbone as GVTBackbone
    from .mm.predictor import Predictor as Predictor
    from .network import GVT
    from .network.explain import explain
    from .weights import load_weights

__all__ = ['GVT', '__version__', 'accelerate', 'blocks', 'explain', 'load_weights', 'ops']

_SUBPACKAGES = ('blocks', 'ops')
_MODULE_OF = {
    'GVT': '.network',
    'accelerate': '.acceleration',
    'explain': '.network',
    'load_weights': '.weights',
    'GVTBackbone': '.mm.backbone',
    'Predictor': '.mm.predictor',
}


def __getattr__(name: str) -> object:
    if name not in (*_SUBPACKAGES, *_MODULE_OF):
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    if problem := core_problem():
        raise ImportError(problem)
    try:
        if name in _SUBPACKAGES:
            return import_module(f'.{name}', __name__)
        return getattr(import_module(_MODULE_OF[name], __name__), name)
    except Exception as error:
        if problem := import_problem(error):
            raise ImportError(problem) from error
        raise


def __dir__() -> 'list[str]':
    return sorted({*globals(), *__all__})


if not registration.is_command_process() and not core_problem():
    registration.register()
