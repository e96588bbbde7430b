"""Reading and checking a user's own data. It needs NumPy and Pillow, and writes nothing to the data."""

from .check import check_dataset
from .index import DatasetIndex

__all__ = ['DatasetIndex', 'check_dataset']
