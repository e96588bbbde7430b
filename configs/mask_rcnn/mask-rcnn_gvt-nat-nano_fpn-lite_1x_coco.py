_base_ = ['../_base_/mask_rcnn_lite.py', '../_base_/coco.py']

model = dict(backbone=dict(arch='nano', drop_path_rate=0.0), neck=dict(in_channels=[64, 128, 256, 512]))
