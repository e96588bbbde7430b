"""Detects small objects in large images, by training on tiles and predicting tile by tile."""

from . import detector, transforms

__all__ = ['detector', 'transforms']
