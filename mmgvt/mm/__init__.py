"""What needs OpenMMLab. Importing this registers our classes with mmengine, and imports no toolbox."""

from . import backbone, crowded, loading, threads, tiles, tta
from .engine import amp, runner

__all__ = ['amp', 'backbone', 'crowded', 'loading', 'runner', 'tiles', 'tta']

threads.keep_teams_whole()
