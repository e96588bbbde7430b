"""A Mask R-CNN small enough to train on a CPU in minutes, for 128-pixel images. Use it with --data."""

_base_ = ['../_base_/mask_rcnn.py', '../_base_/coco.py']

_few = dict(nms_pre=200, max_per_img=64)
model = dict(
    backbone=dict(
        _delete_=True,  # it starts from random weights, and downloads nothing
        type='GVTBackbone',
        arch=dict(embed_dims=64, depths=(1, 1, 2, 1), num_heads=(1, 2, 4, 8), mlp_ratio=2),
        drop_path_rate=0.0,
    ),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=48),
    rpn_head=dict(in_channels=48, feat_channels=48, anchor_generator=dict(scales=[4])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=48, finest_scale=28, roi_layer=dict(sampling_ratio=1)),
        bbox_head=dict(in_channels=48, fc_out_channels=192),
        mask_roi_extractor=dict(out_channels=48, finest_scale=28, roi_layer=dict(sampling_ratio=1)),
        mask_head=dict(in_channels=48, conv_out_channels=48, num_convs=2),
    ),
    train_cfg=dict(rpn_proposal=_few, rcnn=dict(sampler=dict(num=48))),
    test_cfg=dict(rpn=_few, rcnn=dict(max_per_img=30)),
)

_load, _, _truth, _pack = _base_.test_dataloader.dataset.pipeline
_sizes = [dict(type='Resize', scale=(side, side), keep_ratio=True) for side in (112, 128, 144)]
_augment = [dict(type='RandomChoice', transforms=_sizes), dict(type='RandomFlip', prob=0.5)]
_flips = [dict(type='RandomFlip', prob=p) for p in (0.0, 1.0)]
train_dataloader = dict(batch_size=4, num_workers=0, dataset=dict(pipeline=[_load, _truth, *_augment, _pack]))
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dict(pipeline=[_load, _sizes[1], _truth, _pack]))
tta_pipeline = [_load, dict(type='TestTimeAug', transforms=[_sizes, _flips, [_pack]])]
del _few, _load, _, _truth, _pack, _sizes, _augment, _flips

optim_wrapper = dict(optimizer=dict(lr=1e-3), clip_grad=dict(max_norm=5.0))
auto_scale_lr = dict(base_batch_size=4)
train_cfg = dict(val_interval=12)
default_hooks = dict(checkpoint=dict(interval=4))
randomness = dict(seed=0)
