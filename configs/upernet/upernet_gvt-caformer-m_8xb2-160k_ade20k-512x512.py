_base_ = '../_base_/upernet_ade20k.py'

model = dict(backbone=dict(arch='mini-matched', block='caformer', drop_path_rate=0.2))
