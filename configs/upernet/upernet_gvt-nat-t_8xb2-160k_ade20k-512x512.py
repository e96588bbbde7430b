_base_ = '../_base_/upernet_ade20k.py'

model = dict(backbone=dict(arch='tiny'))
