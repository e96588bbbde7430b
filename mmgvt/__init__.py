"""The Group Vision Transformer. Importing it registers the backbone with mmengine and timm, where installed."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from . import ops
from .network import GVT
from .packages import installed_version
from .version import __version__
from .weights import load_weights

__all__ = ['GVT', '__version__', 'load_weights', 'ops']

if find_spec('mmengine'):
    import_module('.mm', __name__)
if find_spec('timm') and installed_version('timm') >= (1, 0, 8):
    import_module('.timm_models', __name__)


def __getattr__(name: str) -> Any:
    if name == 'GVTBackbone':  # lazy, because it needs mmengine and the rest does not
        return import_module('.backbone', __name__).GVTBackbone
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
