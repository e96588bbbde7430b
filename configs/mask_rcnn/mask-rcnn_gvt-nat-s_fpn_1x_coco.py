_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco.py']

model = dict(backbone=dict(arch='small', layer_scale=1e-5))
