_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='base-matched', block='caformer', drop_path_rate=0.6), head=dict(in_channels=1536))
