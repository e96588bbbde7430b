_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco_3x.py']

model = dict(backbone=dict(arch='mini-matched', block='caformer'))
