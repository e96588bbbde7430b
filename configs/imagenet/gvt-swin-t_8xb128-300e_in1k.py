_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='tiny-matched', block='swin'))
