"""What needs OpenMMLab. Importing this registers our classes with mmengine, and imports no toolbox."""

from . import backbone, catalogue, coco_metric, datasets, threads, tiles
from .engine import decay, runner
from .inference import amp, tta

__all__ = ['amp', 'backbone', 'coco_metric', 'decay', 'datasets', 'runner', 'tiles', 'tta']

threads.disable_omp_dynamic()
catalogue.allow_shipped_bases()
catalogue.list_in_mmpretrain()
