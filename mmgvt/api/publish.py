"""`publish`: strips a checkpoint to a safetensors file."""

from ..weights.publish import publish

__all__ = ['publish']
