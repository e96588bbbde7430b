"""The formats of labelled data sets, with one file for each."""

from . import ade20k, cityscapes, class_folders, coco, instance_masks, labelme, masks, voc_boxes, voc_masks, yolo
from .base import SEGMENTATION

MASKS, INSTANCE_MASKS, CLASS_FOLDERS, UNLABELLED = 'masks', 'instance-masks', 'class-folders', 'unlabelled'
# By the name that --format takes, with each special format of semantic masks before the general one.
FORMATS = {
    'cityscapes': cityscapes.FORMAT,
    'ade20k': ade20k.FORMAT,
    'voc-masks': voc_masks.FORMAT,
    MASKS: masks.FORMAT,
    'coco': coco.FORMAT,
    'yolo': yolo.FORMAT,
    'labelme': labelme.FORMAT,
    INSTANCE_MASKS: instance_masks.FORMAT,
    'voc': voc_boxes.FORMAT,
    CLASS_FOLDERS: class_folders.FORMAT,
}
MASK_FORMATS = [name for name, each in FORMATS.items() if each.task == SEGMENTATION] + [INSTANCE_MASKS]
