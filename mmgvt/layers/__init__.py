"""Layers on channels-last maps. Grouped ones take (B, H, W, groups, c) and keep their groups' weights stacked."""

from .attention import GlobalAttention
from .backend import HasBackend, set_backend
from .ffn import FFN
from .gate import Gate
from .grouped import DepthwiseConv, GroupedLinear, GroupedNorm, init_unit_gain, normal_parameter, split_groups
from .residual import add_branch, drop_path_masks

__all__ = [
    'FFN',
    'DepthwiseConv',
    'Gate',
    'GlobalAttention',
    'GroupedLinear',
    'GroupedNorm',
    'HasBackend',
    'add_branch',
    'init_unit_gain',
    'drop_path_masks',
    'normal_parameter',
    'set_backend',
    'split_groups',
]
