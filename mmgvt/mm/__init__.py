"""The OpenMMLab integration. Importing it registers our classes with mmengine, and imports no toolbox."""

from . import backbone, coco_metric, compat, datasets, migrate, tiles
from .engine import runner
from .inference import tta

__all__ = ['backbone', 'coco_metric', 'datasets', 'migrate', 'runner', 'tiles', 'tta']

compat.allow_shipped_bases()
compat.list_in_mmpretrain()
compat.keep_resized_sides()
compat.disable_omp_dynamic()
