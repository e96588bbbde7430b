"""The grouped block, and one file for each base block."""

from . import biformer, caformer, nat, stvit, swin
from .base import BLOCKS, BlockSpec, GroupedBlock, register_block

__all__ = ['BLOCKS', 'BlockSpec', 'GroupedBlock', 'biformer', 'caformer', 'nat', 'register_block', 'stvit', 'swin']
