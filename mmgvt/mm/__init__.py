"""What needs OpenMMLab. Importing this registers our classes with mmengine, and imports no toolbox."""

from . import backbone, catalogue, coco_metric, loading, threads, tiles, tta
from .engine import amp, decay, runner

__all__ = ['amp', 'backbone', 'coco_metric', 'decay', 'loading', 'runner', 'tiles', 'tta']

threads.keep_teams_whole()
catalogue.allow_shipped_bases()
catalogue.list_in_mmpretrain()
