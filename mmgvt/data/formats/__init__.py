"""The formats of labelled data sets, with one file for each."""

from . import ade20k, cityscapes, class_folders, coco, instance_masks, labelme, masks, voc_boxes, voc_masks, yolo

# In the order in which a folder is tried. For each task, the first that recognises the folder reads it.
_MODULES = (cityscapes, ade20k, voc_masks, masks, coco, yolo, labelme, instance_masks, voc_boxes, class_folders)
FORMATS = [module.FORMAT for module in _MODULES]
