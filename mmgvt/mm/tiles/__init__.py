"""Detects small objects in large images, by training on tiles and predicting tile by tile."""

from . import detector, hook, transforms

__all__ = ['detector', 'hook', 'transforms']
