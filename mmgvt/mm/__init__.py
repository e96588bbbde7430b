"""What needs OpenMMLab. Importing this registers our classes with mmengine, and imports no toolbox."""

from .. import backbone
from . import loading, runner, threads, tta

__all__ = ['backbone', 'loading', 'runner', 'tta']

threads.keep_teams_whole()
