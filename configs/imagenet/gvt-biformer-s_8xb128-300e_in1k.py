_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='small-matched', block='biformer', drop_path_rate=0.15))
