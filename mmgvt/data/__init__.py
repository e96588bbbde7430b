"""Reading and checking a data folder. It needs only NumPy and Pillow, and never writes to the folder."""

from .check import check_dataset
from .index import DatasetIndex

__all__ = ['DatasetIndex', 'check_dataset']
