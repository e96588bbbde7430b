_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='tiny-matched', block='caformer'), head=dict(in_channels=1280))
