_base_ = ['../_base_/cascade_mask_rcnn.py', '../_base_/coco_3x.py']

model = dict(
    backbone=dict(arch='base-matched', block='caformer', drop_path_rate=0.5),
    neck=dict(in_channels=[192, 384, 768, 1536]),
)
