"""Detecting small objects in large images: training on tiles, and predicting tile by tile."""

from . import predicting, training
from .fitting import fit_tiles

__all__ = ['fit_tiles', 'predicting', 'training']
