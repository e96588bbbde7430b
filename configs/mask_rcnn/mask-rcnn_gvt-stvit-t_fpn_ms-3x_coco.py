_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco_3x.py']

model = dict(backbone=dict(arch='tiny-matched', block='stvit'))
sync_bn = 'torch'  # STViT's blocks have batch norms, and each GPU has only two images
