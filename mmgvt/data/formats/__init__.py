"""The formats of labelled data sets, with one file for each."""

from . import ade20k, cityscapes, class_folders, coco, instance_masks, labelme, masks, voc_boxes, voc_masks, yolo

# In the order in which a folder is tried. For each task, the first that recognises the folder reads it.
FORMATS = (
    cityscapes.FORMAT,
    ade20k.FORMAT,
    voc_masks.FORMAT,
    masks.FORMAT,
    coco.FORMAT,
    yolo.FORMAT,
    labelme.FORMAT,
    instance_masks.FORMAT,
    voc_boxes.FORMAT,
    class_folders.FORMAT,
)
