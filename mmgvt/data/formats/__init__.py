"""One file for each way to arrange a labelled data set."""

from . import ade20k, cityscapes, class_folders, coco, instance_masks, labelme, masks, voc_boxes, voc_masks, yolo

# In the order in which a folder is tried. For each task, the first that recognises the folder reads it.
LAYOUTS = (
    cityscapes.LAYOUT,
    ade20k.LAYOUT,
    voc_masks.LAYOUT,
    masks.LAYOUT,
    coco.LAYOUT,
    yolo.LAYOUT,
    labelme.LAYOUT,
    instance_masks.LAYOUT,
    voc_boxes.LAYOUT,
    class_folders.LAYOUT,
)
