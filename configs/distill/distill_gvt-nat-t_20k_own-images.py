"""GVT-Tiny inherits from Swin-T, then learns its maps of the folder given with --data. `mmgvt distill` runs this."""

_base_ = '../_base_/runtime.py'
default_scope = 'mmengine'
env_cfg = dict(cudnn_benchmark=True)  # the training crops have one size
_size = 224

model = dict(
    type='GVTDistiller',
    backbone=dict(type='GVTBackbone', arch='tiny', drop_path_rate=0.0, init_cfg=dict(type='Inherit')),
    teacher=dict(name=None, weights=None, size=_size),  # with neither, the backbone's default donor
    mean=[123.675, 116.28, 103.53],
    std=[58.395, 57.12, 57.375],
)


def _loader(size, training):
    crop = dict(type='LoadSquareCrop', size=size, augment=training)
    return dict(
        batch_size=32,
        num_workers=4,
        persistent_workers=training,
        pin_memory=True,
        collate_fn=dict(type='default_collate'),
        sampler=dict(type='InfiniteSampler' if training else 'DefaultSampler', shuffle=training),
        dataset=dict(type='UnlabelledImages', data_root='data/images', test_mode=not training, pipeline=[crop]),
    )


train_dataloader = _loader(_size, True)
val_dataloader = test_dataloader = _loader(_size, False)
val_evaluator = test_evaluator = dict(type='FeatureAgreement')
del _size

# The warm start of init_cfg=dict(type='Inherit') reads its optimiser, rate and clipping from here too.
# There is no auto_scale_lr: scaled with the batch, this rate would be too high on a few GPUs already.
optim_wrapper = dict(
    type='OptimWrapper',
    constructor='MuonConstructor',
    optimizer=dict(type='Muon', lr=7e-4, weight_decay=0.01),
    clip_grad=dict(max_norm=5.0),
)
train_cfg = dict(type='IterBasedTrainLoop', max_iters=20000, val_interval=2000)
param_scheduler = [
    dict(type='LinearLR', by_epoch=False, start_factor=0.01, end=2000),
    dict(type='CosineAnnealingLR', by_epoch=False, eta_min_ratio=0.01, begin=2000, end=20000),
]

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=2000, max_keep_ckpts=2),
)
log_processor = dict(by_epoch=False)
