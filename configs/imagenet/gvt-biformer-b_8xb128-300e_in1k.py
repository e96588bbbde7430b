_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='base-matched', block='biformer', drop_path_rate=0.4), head=dict(in_channels=1280))
