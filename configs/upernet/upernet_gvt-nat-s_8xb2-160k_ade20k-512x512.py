_base_ = '../_base_/upernet_ade20k.py'

model = dict(backbone=dict(arch='small', drop_path_rate=0.5, layer_scale=1e-5))
