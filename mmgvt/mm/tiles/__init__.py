"""Detecting small objects in large images: training on tiles, and predicting tile by tile."""

from . import predicting, training
from .plan import TilePlan, plan_tiles

__all__ = ['TilePlan', 'plan_tiles', 'predicting', 'training']
