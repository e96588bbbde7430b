_base_ = '../_base_/imagenet.py'

model = dict(
    backbone=dict(arch='small-matched', block='stvit', drop_path_rate=0.4, layer_scale=(None, None, 1e-6, 1e-6)),
    head=dict(in_channels=1536),
)
