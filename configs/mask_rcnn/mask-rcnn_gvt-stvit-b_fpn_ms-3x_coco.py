_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco_3x.py']

model = dict(
    backbone=dict(arch='base-matched', block='stvit', drop_path_rate=0.5, layer_scale=(None, None, 1e-6, 1e-6)),
    neck=dict(in_channels=[160, 320, 640, 1280]),
)
sync_bn = 'torch'  # STViT's blocks have batch norms, and each GPU has only two images
