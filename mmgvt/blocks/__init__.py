"""The grouped block, and one file for each base block."""

from . import biformer, caformer, nat, stvit, swin  # noqa: F401  # each registers its block
from .base import BLOCKS, DropPathMasks, GroupedBlock, register_block
from .spec import BlockSpec, Grouping

__all__ = ['BLOCKS', 'BlockSpec', 'DropPathMasks', 'GroupedBlock', 'Grouping', 'register_block']
