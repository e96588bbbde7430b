"""The Group Vision Transformer. Importing it registers the backbone with mmengine and timm, where installed."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import blocks, ops
from .network import GVT, explain
from .packages import can_import, installed_version
from .version import __version__
from .weights import load_weights

if TYPE_CHECKING:
    from .mm.backbone import GVTBackbone as GVTBackbone
    from .mm.predictor import Predictor as Predictor

__all__ = ['GVT', '__version__', 'blocks', 'explain', 'load_weights', 'ops']

_OLDEST_TIMM = (1, 0, 8)
_NEED_MMENGINE = {'GVTBackbone': '.mm.backbone', 'Predictor': '.mm.predictor'}  # the rest does not

# A package that is installed but broken has no registry to join, and must not stop `mmgvt doctor` from saying so.
if can_import('mmengine.runner'):
    for _module in '.mm', '.pretrain.starting':
        import_module(_module, __name__)
if installed_version('timm') >= _OLDEST_TIMM and can_import('timm'):
    import_module('.timm_models', __name__)


def __getattr__(name: str) -> type:
    if name in _NEED_MMENGINE:
        return getattr(import_module(_NEED_MMENGINE[name], __name__), name)
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
