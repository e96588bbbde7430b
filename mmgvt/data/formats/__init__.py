"""The formats of labelled data sets, with one file for each."""

from . import ade20k, cityscapes, class_folders, coco, instance_masks, labelme, masks, voc_boxes, voc_masks, yolo

# By the name that --format takes, and in the order in which a folder is tried.
FORMATS = {
    'cityscapes': cityscapes.FORMAT,
    'ade20k': ade20k.FORMAT,
    'voc-masks': voc_masks.FORMAT,
    'masks': masks.FORMAT,
    'coco': coco.FORMAT,
    'yolo': yolo.FORMAT,
    'labelme': labelme.FORMAT,
    'instance-masks': instance_masks.FORMAT,
    'voc': voc_boxes.FORMAT,
    'class-folders': class_folders.FORMAT,
}
