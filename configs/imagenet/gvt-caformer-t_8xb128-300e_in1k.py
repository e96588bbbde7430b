_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='tiny-matched', block='caformer', drop_path_rate=0.3), head=dict(in_channels=1280))
