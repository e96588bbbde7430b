_base_ = '../_base_/upernet_ade20k.py'

model = dict(
    backbone=dict(arch='tiny-matched', block='caformer'),
    decode_head=dict(in_channels=[160, 320, 640, 1280]),
    auxiliary_head=dict(in_channels=640),
)
