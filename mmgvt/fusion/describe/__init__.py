"""Turns modules into the typed parts of `parts.py`. Whatever is not wholly recognised is opaque, with the reason.

The functions take a slot's name, which goes into that reason, and the input `x`, whose type and device every weight
must share.
"""

from .blocks import describe_block
from .resamplers import describe_downsampler, describe_merging, describe_tokenizer
from .snapshot import Snapshot

__all__ = ['Snapshot', 'describe_block', 'describe_downsampler', 'describe_merging', 'describe_tokenizer']
