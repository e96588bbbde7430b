"""What a model found in one image. Results hold NumPy arrays, and need no toolbox."""

from .base import Result
from .classification import ClassificationResult
from .detection import DetectionResult
from .segmentation import SegmentationResult

__all__ = ['ClassificationResult', 'DetectionResult', 'Result', 'SegmentationResult']
