_base_ = '../_base_/upernet_ade20k.py'

model = dict(
    backbone=dict(
        arch='swin-tiny',
        init_cfg=dict(type='Pretrained', checkpoint='hf-hub:timm/swin_tiny_patch4_window7_224.ms_in1k'),
    ),
    decode_head=dict(in_channels=[96, 192, 384, 768]),
    auxiliary_head=dict(in_channels=384),
)
