"""Saving results as a labelled data set, for a labelling tool to import. There is one file for each format."""

from .base import DatasetWriter
from .coco import CocoWriter
from .labelme import LabelmeWriter
from .masks import MaskWriter
from .yolo import YoloWriter

WRITERS = {writer.name: writer for writer in (CocoWriter, YoloWriter, LabelmeWriter, MaskWriter)}

__all__ = ['WRITERS', 'DatasetWriter']
