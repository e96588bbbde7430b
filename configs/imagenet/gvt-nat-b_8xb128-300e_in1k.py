_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='base', drop_path_rate=0.5))
