_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco.py']

model = dict(backbone=dict(arch='mini-matched', block='caformer', drop_path_rate=0.1))
