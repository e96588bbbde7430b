"""Each command as a function with keyword arguments: `from mmgvt import api; api.train(...)`.

A function's module is imported on first use, since some commands need OpenMMLab and others do not.
"""

import sys
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import TYPE_CHECKING

from ..utils.chatter import without_chatter

if TYPE_CHECKING:
    from .benchmark import benchmark as benchmark
    from .check import check as check
    from .convert import convert as convert
    from .cost import cost as cost
    from .demo import demo as demo
    from .distill import distill as distill
    from .diversity import diversity as diversity
    from .doctor import doctor as doctor
    from .export import export as export
    from .inherit import inherit as inherit
    from .predict import predict as predict
    from .publish import publish as publish
    from .test import test as test
    from .train import train as train

_HELPERS = ('defaults', 'doctor_gpu', 'interface_steps', 'launch', 'shipped_probes')  # every other module is a command
__all__ = [module.name for module in iter_modules(__path__) if module.name not in _HELPERS]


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
