"""What needs OpenMMLab. Importing this registers our classes with mmengine, and imports no toolbox."""

from .. import backbone
from . import loading, runner, tta

__all__ = ['backbone', 'loading', 'runner', 'tta']
