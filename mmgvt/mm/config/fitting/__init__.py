"""What --data does to a config: its datasets, its heads' classes, its metrics, and how it reads pixels."""

from .data_folder import DataFolder, is_set_by_data, steps_per_epoch
from .unfitted import unfit

__all__ = ['DataFolder', 'is_set_by_data', 'steps_per_epoch', 'unfit']
