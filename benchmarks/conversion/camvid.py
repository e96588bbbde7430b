"""The study's UperNet for CamVid at 128 pixels high, on Swin-T."""

_base_ = '../study/configs/camvid_full.py'

model = dict(
    backbone=dict(
        arch='swin-tiny',
        init_cfg=dict(type='Pretrained', checkpoint='hf-hub:timm/swin_tiny_patch4_window7_224.ms_in1k'),
    ),
    decode_head=dict(in_channels=[96, 192, 384, 768]),
    auxiliary_head=dict(in_channels=384),
)
