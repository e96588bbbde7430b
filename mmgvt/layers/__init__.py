"""Layers on channels-last maps. Grouped ones take (B, H, W, groups, c) and keep their groups' weights stacked."""

from .attention import GlobalAttention
from .ffn import FFN
from .gate import Gate
from .grouped import DepthwiseConv, GroupedLinear, GroupedNorm, pad_to_multiple, split_groups

__all__ = [
    'FFN',
    'DepthwiseConv',
    'Gate',
    'GlobalAttention',
    'GroupedLinear',
    'GroupedNorm',
    'pad_to_multiple',
    'split_groups',
]
