_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='small', drop_path_rate=0.3, layer_scale=1e-5))
