"""The lite Mask R-CNN on Swin-T, for Penn-Fudan at about 224 pixels on the shorter side."""

_base_ = '../../configs/mask_rcnn/mask-rcnn_swin-t_fpn-lite_1x_coco.py'

_load, _, _truth, _pack = _base_.test_dataloader.dataset.pipeline
_any_size = dict(type='RandomChoiceResize', scales=[(side, 352) for side in (160, 192, 224, 256)], keep_ratio=True)
_resize, _flip = dict(type='Resize', scale=(352, 224), keep_ratio=True), dict(type='RandomFlip', prob=0.5)
train_dataloader = dict(num_workers=0, dataset=dict(pipeline=[_load, _truth, _any_size, _flip, _pack]))
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dict(pipeline=[_load, _resize, _truth, _pack]))
del _load, _, _truth, _pack, _any_size, _resize, _flip

optim_wrapper = dict(
    optimizer=dict(lr=8e-4, fused=True),
    clip_grad=dict(max_norm=5.0),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.15))),
)
auto_scale_lr = dict(enable=False)
train_cfg = dict(val_interval=4)
randomness = dict(seed=0)
