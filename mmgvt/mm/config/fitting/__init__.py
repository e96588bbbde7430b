"""What --data does to a config: its datasets, its heads' classes, its metrics, and how it reads pixels."""

from .data_folder import DataFolder, drop_coco_filter, is_set_by_data, steps_per_epoch
from .unfitted import record_changes, unfit

__all__ = ['DataFolder', 'drop_coco_filter', 'is_set_by_data', 'record_changes', 'steps_per_epoch', 'unfit']
