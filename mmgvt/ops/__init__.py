"""Leaf operators. A layer calls one with its backend's name, and the operator chooses how to compute it."""

from ..errors import BackendError
from .activations import star_relu
from .backends import BACKENDS
from .dense import dense_attention
from .eager.attention import attention
from .linear import grouped_linear
from .neighborhood import neighborhood_attention, packed_neighborhood_attention
from .norm import layer_norm_to_nchw
from .padding import crop, pad_to_at_least, pad_to_multiple
from .pooling import pool_to_grid

__all__ = [
    'BACKENDS',
    'BackendError',
    'attention',
    'crop',
    'dense_attention',
    'grouped_linear',
    'layer_norm_to_nchw',
    'neighborhood_attention',
    'packed_neighborhood_attention',
    'pad_to_at_least',
    'pad_to_multiple',
    'pool_to_grid',
    'star_relu',
]
