_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='tiny-matched', block='biformer', drop_path_rate=0.1), head=dict(in_channels=768))
