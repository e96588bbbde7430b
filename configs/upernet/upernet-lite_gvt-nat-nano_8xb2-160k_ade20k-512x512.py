"""UperNet with heads of an eighth of the usual width, on GVT-Nano."""

_base_ = '../_base_/upernet_ade20k.py'

model = dict(
    backbone=dict(arch='nano', drop_path_rate=0.0),
    decode_head=dict(in_channels=[64, 128, 256, 512], channels=64),
    auxiliary_head=dict(in_channels=256, channels=64),
)
