"""GVT-Tiny on ImageNet-1K: 300 epochs, of which 5 warm up, and 10 more at the lowest learning rate."""

_base_ = 'runtime.py'
default_scope = 'mmpretrain'
data_root = 'data/imagenet'
env_cfg = dict(cudnn_benchmark=True)  # the training crops have one size

data_preprocessor = dict(num_classes=1000, to_rgb=True, mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
model = dict(
    type='ImageClassifier',
    backbone=dict(type='GVTBackbone', out_indices=(3,), drop_path_rate=0.2),
    neck=dict(type='GlobalAveragePooling'),
    head=dict(
        type='LinearClsHead',
        in_channels=1024,
        num_classes=1000,
        loss=dict(type='LabelSmoothLoss', label_smooth_val=0.1, mode='original'),
        init_cfg=dict(type='TruncNormal', layer='Linear', std=0.02),
    ),
    train_cfg=dict(augments=[dict(type='Mixup', alpha=0.8), dict(type='CutMix', alpha=1.0)]),
)

_bicubic = dict(backend='pillow', interpolation='bicubic')
_augment = [
    dict(type='RandomResizedCrop', scale=224, **_bicubic),
    dict(type='RandomFlip', prob=0.5),
    dict(
        type='RandAugment',
        policies='timm_increasing',
        num_policies=2,
        magnitude_level=9,
        magnitude_std=0.5,
        total_level=10,
        hparams=dict(pad_val=[104, 116, 124], interpolation='bicubic'),
    ),
    dict(
        type='RandomErasing',
        erase_prob=0.25,
        mode='rand',
        max_area_ratio=1 / 3,
        fill_color=data_preprocessor['mean'][::-1],
        fill_std=data_preprocessor['std'][::-1],
    ),
]
_centre = [dict(type='ResizeEdge', scale=256, **_bicubic), dict(type='CenterCrop', crop_size=224)]


def _loader(root, split, steps):
    pipeline = [dict(type='LoadImageFromFile'), *steps, dict(type='PackInputs')]
    return dict(
        batch_size=128,
        num_workers=6,
        persistent_workers=True,
        pin_memory=True,
        collate_fn=dict(type='default_collate'),
        sampler=dict(type='DefaultSampler', shuffle=split == 'train'),
        dataset=dict(type='ImageNet', data_root=root, split=split, pipeline=pipeline),
    )


train_dataloader = _loader(data_root, 'train', _augment)
val_dataloader = test_dataloader = _loader(data_root, 'val', _centre)
val_evaluator = test_evaluator = dict(type='Accuracy', topk=(1, 5))
del _bicubic, _augment, _centre

optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.05),
    clip_grad=dict(max_norm=5.0),
    paramwise_cfg=dict(flat_decay_mult=0.0, custom_keys=dict(relative_position_bias_table=dict(decay_mult=0.0))),
)
auto_scale_lr = dict(enable=None, base_batch_size=1024)  # --data and --batch-size turn it on, unless it is False
train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=310, val_interval=1)
# 1e-6, up to 1e-3, down to 1e-5. The ends are ratios so that they follow --auto-scale-lr.
param_scheduler = [
    dict(type='LinearLR', start_factor=1e-3, end=5, convert_to_iter_based=True),
    dict(type='CosineAnnealingLR', eta_min_ratio=0.01, begin=5, end=300, convert_to_iter_based=True),
]

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=100),
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=3),
    visualization=dict(type='VisualizationHook', enable=False),
)
visualizer = dict(type='UniversalVisualizer', vis_backends=[dict(type='LocalVisBackend')])
