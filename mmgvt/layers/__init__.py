"""Layers on channels-last maps. Grouped ones take (B, H, W, groups, c) and keep their groups' weights stacked."""

from .attention import GlobalAttention
from .backend import HasBackend, set_backend
from .ffn import FFN
from .gate import Gate
from .grouped import DepthwiseConv, GroupedLinear, GroupedNorm, init_unit_gain, normal_parameter, split_groups

__all__ = [
    'FFN',
    'DepthwiseConv',
    'Gate',
    'GlobalAttention',
    'GroupedLinear',
    'GroupedNorm',
    'HasBackend',
    'init_unit_gain',
    'normal_parameter',
    'set_backend',
    'split_groups',
]
