"""Attention and fused functions, and the choice among their backends."""

from .backends import BACKENDS, BackendError
from .neighborhood import neighborhood_attention

__all__ = ['BACKENDS', 'BackendError', 'neighborhood_attention']
