_base_ = ['../_base_/cascade_mask_rcnn.py', '../_base_/coco_3x.py']

model = dict(
    backbone=dict(arch='small-matched', block='stvit', drop_path_rate=0.3, layer_scale=(None, None, 1e-6, 1e-6)),
    neck=dict(in_channels=[192, 384, 768, 1536]),
)
sync_bn = 'torch'  # STViT's blocks have batch norms, and each GPU has only two images
