_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='tiny-matched', block='biformer'), head=dict(in_channels=768))
