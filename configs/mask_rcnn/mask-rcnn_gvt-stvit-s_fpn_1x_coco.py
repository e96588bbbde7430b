_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco.py']

model = dict(
    backbone=dict(arch='small-matched', block='stvit', layer_scale=(None, None, 1e-6, 1e-6)),
    neck=dict(in_channels=[192, 384, 768, 1536]),
)
sync_bn = 'torch'  # STViT's blocks have batch norms, and each GPU has only two images
