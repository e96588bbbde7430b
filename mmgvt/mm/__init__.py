"""What needs OpenMMLab. Importing this registers our classes with mmengine, and imports no toolbox."""

from .. import backbone
from . import crops, distill, loading, runner, threads, tta

__all__ = ['backbone', 'crops', 'distill', 'loading', 'runner', 'tta']

threads.keep_teams_whole()
