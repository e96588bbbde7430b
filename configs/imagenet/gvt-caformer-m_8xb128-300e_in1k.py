_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='mini-matched', block='caformer', drop_path_rate=0.15))
