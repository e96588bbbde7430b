"""Registers mmgvt with mmengine and timm, which takes seconds because it imports them and torch.

`import mmgvt` does so at once, in every program but the `mmgvt` command. The command first parses its flags, and then
registers unless it needs no model. A process that is not recognised as the command is only slower to start.
"""

import sys
import warnings
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

from .utils.packages import after_import, can_import, installed_version
from .utils.remedies import import_problem

_OLDEST_TIMM = (1, 0, 8)
_WITH_MMENGINE = ('.mm', '.pretrain.hook', '.pretrain.convert.hook')  # importing each registers its classes


def is_command_process() -> bool:
    """Returns whether Python is importing this package in order to run `python -m mmgvt` or the `mmgvt` script."""
    if getattr(sys, 'argv', [])[:1] == ['-m']:  # as long as Python looks for the module, which may be another
        words = getattr(sys, 'orig_argv', [])  # since Python 3.10
        return len(words) > len(sys.argv) and words[-len(sys.argv)] == 'mmgvt'
    script = Path(getattr(sys.modules.get('__main__'), '__file__', None) or '')
    return script.name == 'mmgvt' and script.is_file() and b'from mmgvt.cli import main' in script.read_bytes()


def register(defer_timm: bool = False) -> None:
    """Registers with whichever of mmengine and timm work. It needs a working torch, and may be called again.

    Args:
        defer_timm: Whether to wait until something else imports timm, which most commands never do.
    """
    import_module('.network', __package__)  # for torch's registry of operators, which an exported graph may name
    # A package that is installed but broken has no registry to join, and must not stop `mmgvt doctor` from saying so.
    if can_import('mmengine.runner'):
        _register_with_mmengine()
    if installed_version('timm') < _OLDEST_TIMM or f'{__package__}.timm_models' in sys.modules:
        return
    if defer_timm and PathFinder.find_spec('timm'):  # the import hook would miss a timm that another finder supplies
        after_import('timm', _register_with_timm)
    elif can_import('timm'):
        _register_with_timm()


def _register_with_mmengine() -> None:
    try:
        for module in _WITH_MMENGINE:
            import_module(module, __package__)
    except Exception as error:
        problem = import_problem(error)
        if problem is None:
            raise
        warnings.warn(f'mmgvt is not registered with mmengine, because {problem}', stacklevel=1)


def _register_with_timm(timm: object = None) -> None:
    import_module('.timm_models', __package__)
