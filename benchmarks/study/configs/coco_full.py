"""The demo's Mask R-CNN heads on the whole GVT-Tiny, for COCO images 160 pixels high."""

_base_ = '../../../configs/demo/mask-rcnn_gvt-nat-pico_shapes.py'

model = dict(
    backbone=dict(_delete_=True, type='GVTBackbone', arch='tiny', drop_path_rate=0.0),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)

_load, _, _truth, _pack = _base_.test_dataloader.dataset.pipeline
_sizes = [dict(type='Resize', scale=(side * 4 // 3, side), keep_ratio=True) for side in (128, 160, 192)]
_augment = [dict(type='RandomChoice', transforms=_sizes), dict(type='RandomFlip', prob=0.5)]
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=[_load, _truth, *_augment, _pack]))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=[_load, _sizes[1], _truth, _pack]))

optim_wrapper = dict(paramwise_cfg=dict(_delete_=True, custom_keys=dict(backbone=dict(lr_mult=0.2))))
auto_scale_lr = None
default_hooks = dict(checkpoint=dict(interval=12))
