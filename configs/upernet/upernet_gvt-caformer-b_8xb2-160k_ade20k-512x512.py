_base_ = '../_base_/upernet_ade20k.py'

model = dict(
    backbone=dict(arch='base-matched', block='caformer', drop_path_rate=0.5),
    decode_head=dict(in_channels=[192, 384, 768, 1536]),
    auxiliary_head=dict(in_channels=768),
)
