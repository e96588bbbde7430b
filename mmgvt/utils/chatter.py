"""Keeps routine notices of other packages off the terminal. They are known by their source, never by their text.

- pycocotools prints its progress whenever it reads annotations.
- While they are imported, the toolboxes report each optional part that is missing, such as a lane detector's operator.

Neither has a setting for that. `sys.stdout` is never replaced, so the user's own output is not touched.
"""

from __future__ import annotations

import sys
import warnings
from contextlib import ExitStack, contextmanager
from logging import ERROR, LogRecord
from types import ModuleType
from typing import Iterator

from .packages import ImportHook, RunModule

_COCO = 'pycocotools.coco'
_TOOLBOX_PARTS = [f'{name}.{part}' for name in ('mmdet', 'mmseg', 'mmpretrain') for part in ('datasets', 'models')]
_OTHER_COCO_METRIC = 'mmdet.evaluation.metrics.faster_coco_metric'  # it warns that "metrics will not be computed"


def _mute_print(module: ModuleType, undo: ExitStack) -> None:
    """Shadows `print` in one module, until `undo` is closed."""
    if 'print' not in vars(module):
        vars(module)['print'] = lambda *args, **kwargs: None
        undo.callback(vars(module).pop, 'print', None)


def _import_toolbox_quietly(run: RunModule, module: ModuleType) -> None:
    from mmengine.logging import MMLogger, print_log

    def errors_only(record: LogRecord) -> bool:
        return record.levelno >= ERROR

    with ExitStack() as undo:
        _mute_print(sys.modules[print_log.__module__], undo)  # print_log prints if it is given no logger
        logger = MMLogger.get_current_instance()
        logger.addFilter(errors_only)
        undo.callback(logger.removeFilter, errors_only)
        if module.__name__ == _OTHER_COCO_METRIC:
            undo.enter_context(warnings.catch_warnings())
            warnings.simplefilter('ignore')
        run(module)


@contextmanager
def without_chatter() -> Iterator[None]:
    """Silences both kinds of notice within a block, or within each call of a function that it decorates."""
    with ExitStack() as undo:

        def import_coco(run: RunModule, module: ModuleType) -> None:
            run(module)
            _mute_print(module, undo)

        if _COCO in sys.modules:
            _mute_print(sys.modules[_COCO], undo)
        quiet = dict.fromkeys([*_TOOLBOX_PARTS, _OTHER_COCO_METRIC], _import_toolbox_quietly)
        hook = ImportHook({_COCO: import_coco, **quiet})
        undo.callback(sys.meta_path.remove, hook.install())
        yield
