_base_ = ['../_base_/mask_rcnn_lite.py', '../_base_/coco.py']

model = dict(
    backbone=dict(
        arch='swin-tiny',
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='hf-hub:timm/swin_tiny_patch4_window7_224.ms_in1k'),
    ),
    neck=dict(in_channels=[96, 192, 384, 768]),
)
