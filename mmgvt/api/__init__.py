"""Each command as a function with keyword arguments: `from mmgvt import api; api.train(...)`.

A function's module is imported on first use, since some commands need OpenMMLab and others do not.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ..utils.chatter import without_chatter

if TYPE_CHECKING:
    from .benchmark import benchmark
    from .check import check
    from .cost import cost
    from .demo import demo
    from .distill import distill
    from .diversity import diversity
    from .doctor import doctor
    from .export import export
    from .inherit import inherit
    from .predict import predict
    from .publish import publish
    from .test import test
    from .train import train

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


class _Commands(ModuleType):
    """The type of this package. It keeps `api.train` a function, though a submodule has the same name."""

    def __getattr__(self, name: str) -> object:
        if name not in __all__:
            raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
        return without_chatter()(getattr(import_module(f'.{name}', __name__), name))

    def __setattr__(self, name: str, value: object) -> None:
        if not (name in __all__ and isinstance(value, ModuleType)):  # importing a submodule would bind it here
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Commands
