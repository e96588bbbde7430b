_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco_3x.py']

model = dict(backbone=dict(arch='small', drop_path_rate=0.35, layer_scale=1e-5))
