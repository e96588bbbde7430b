_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='base', drop_path_rate=0.5, layer_scale=1e-5))
