"""A UperNet small enough to train on a CPU in minutes, for images 128 pixels high. Use it with --data."""

_base_ = '../_base_/upernet_ade20k.py'

# From mmseg's near-zero start, a short run spends every feature on the commonest class.
_bold = dict(type='Normal', std=0.3, override=dict(name='conv_seg'))
model = dict(
    data_preprocessor=dict(size=(128, 128)),
    backbone=dict(
        _delete_=True,  # it starts from random weights, and downloads nothing
        type='GVTBackbone',
        arch=dict(embed_dims=64, depths=(1, 1, 2, 1), num_heads=(1, 2, 4, 8), mlp_ratio=2),
        drop_path_rate=0.0,
    ),
    decode_head=dict(in_channels=[64, 128, 256, 512], channels=48, init_cfg=_bold),
    auxiliary_head=dict(in_channels=256, channels=32, init_cfg=_bold),
)

_load, _, _truth, _pack = _base_.test_dataloader.dataset.pipeline
_sizes = [dict(type='Resize', scale=(4 * side, side), keep_ratio=True) for side in (112, 128, 144)]
_augment = [
    dict(type='RandomResize', scale=(512, 128), ratio_range=(0.9, 1.3), keep_ratio=True),
    dict(type='RandomCrop', crop_size=(128, 128)),
    dict(type='RandomFlip', prob=0.5),
]
_flips = [dict(type='RandomFlip', prob=p) for p in (0.0, 1.0)]
train_dataloader = dict(batch_size=4, num_workers=0, dataset=dict(pipeline=[_load, _truth, *_augment, _pack]))
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dict(pipeline=[_load, _sizes[1], _truth, _pack]))
test_pipeline = [_load, _sizes[1], _pack]
tta_pipeline = [_load, dict(type='TestTimeAug', transforms=[_sizes, _flips, [_truth], [_pack]])]
del _bold, _load, _, _truth, _pack, _sizes, _augment, _flips

optim_wrapper = dict(optimizer=dict(lr=2e-3))
auto_scale_lr = dict(base_batch_size=4)
train_cfg = dict(max_iters=1000, val_interval=1000)
param_scheduler = [
    dict(type='LinearLR', by_epoch=False, start_factor=0.01, end=50),
    dict(type='PolyLR', by_epoch=False, power=1.0, begin=50, end=1000),
]
default_hooks = dict(checkpoint=dict(interval=250))
randomness = dict(seed=0)
