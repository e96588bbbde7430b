_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco_3x.py']

model = dict(backbone=dict(arch='tiny-matched', block='caformer'), neck=dict(in_channels=[160, 320, 640, 1280]))
