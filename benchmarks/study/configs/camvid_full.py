"""The same head and data, on the whole GVT-Tiny. The backbone learns at a fifth of the head's rate."""

_base_ = 'camvid.py'

model = dict(
    backbone=dict(_delete_=True, type='GVTBackbone', arch='tiny', drop_path_rate=0.0),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)

optim_wrapper = dict(paramwise_cfg=dict(_delete_=True, custom_keys=dict(backbone=dict(lr_mult=0.2))))
train_cfg = dict(val_interval=1000)
