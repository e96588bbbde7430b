_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco.py']

model = dict(
    backbone=dict(arch='tiny-matched', block='caformer', drop_path_rate=0.1),
    neck=dict(in_channels=[160, 320, 640, 1280]),
)
