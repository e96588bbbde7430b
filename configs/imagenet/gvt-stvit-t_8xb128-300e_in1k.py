_base_ = '../_base_/imagenet.py'

model = dict(backbone=dict(arch='tiny-matched', block='stvit', drop_path_rate=0.1))
