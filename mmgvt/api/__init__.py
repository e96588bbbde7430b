"""Each command's work, as a function with keyword arguments: `from mmgvt import api; api.train(...)`.

A function's module is imported when it is first asked for, since some need OpenMMLab and others do not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ..chatter import without_chatter

if TYPE_CHECKING:
    from ..data import take_inventory as check
    from ..weights.publish import publish
    from .benchmarking import benchmark
    from .counting import cost
    from .demonstration import demo
    from .distilling import distill
    from .exporting import export
    from .features import diversity
    from .inheriting import inherit
    from .installation import doctor
    from .predicting import predict
    from .testing import test
    from .training import train

__all__ = [
    'benchmark',
    'check',
    'cost',
    'demo',
    'distill',
    'diversity',
    'doctor',
    'export',
    'inherit',
    'predict',
    'publish',
    'test',
    'train',
]

_HOMES = {
    'benchmark': '.benchmarking:benchmark',
    'check': '..data:take_inventory',
    'cost': '.counting:cost',
    'demo': '.demonstration:demo',
    'distill': '.distilling:distill',
    'diversity': '.features:diversity',
    'doctor': '.installation:doctor',
    'export': '.exporting:export',
    'inherit': '.inheriting:inherit',
    'predict': '.predicting:predict',
    'publish': '..weights.publish:publish',
    'test': '.testing:test',
    'train': '.training:train',
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    module, function = _HOMES[name].split(':')
    return without_chatter()(getattr(import_module(module, __name__), function))
