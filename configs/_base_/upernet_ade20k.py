"""UperNet on GVT-Tiny, for 160K iterations of ADE20K."""

_base_ = 'runtime.py'
default_scope = 'mmseg'
data_root = 'data/ade/ADEChallengeData2016'
env_cfg = dict(cudnn_benchmark=True)  # the training crops have one size

_head = dict(num_classes=150, norm_cfg=dict(type='SyncBN'), dropout_ratio=0.1, align_corners=False)
model = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(
        type='SegDataPreProcessor',
        bgr_to_rgb=True,
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        size=(512, 512),
        seg_pad_val=255,
    ),
    backbone=dict(type='GVTBackbone', drop_path_rate=0.3, init_cfg=dict(type='Inherit')),
    decode_head=dict(type='UPerHead', in_channels=[128, 256, 512, 1024], in_index=[0, 1, 2, 3], channels=512, **_head),
    auxiliary_head=dict(
        type='FCNHead',
        in_channels=512,
        in_index=2,
        channels=256,
        num_convs=1,
        concat_input=False,
        loss_decode=dict(type='CrossEntropyLoss', loss_weight=0.4),
        **_head,
    ),
    test_cfg=dict(mode='whole'),
)

_load, _truth, _pack = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations'), dict(type='PackSegInputs')
_test_sizes = [dict(type='Resize', scale=(4 * side, side), keep_ratio=True) for side in range(256, 897, 128)]


def _split(name, pipeline):
    folders = dict(img_path=f'images/{name}', seg_map_path=f'annotations/{name}')
    return dict(type='ADE20KDataset', data_prefix=folders, pipeline=pipeline)


_augment = [
    dict(type='RandomResize', scale=(2048, 512), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type='RandomCrop', crop_size=(512, 512), cat_max_ratio=0.75),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PhotoMetricDistortion'),
]
train_dataloader = dict(
    batch_size=2,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type='InfiniteSampler', shuffle=True),
    dataset=dict(_split('training', [_load, _truth, *_augment, _pack]), data_root=data_root),
)
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(_split('validation', [_load, _test_sizes[2], _truth, _pack]), data_root=data_root),
)
test_pipeline = [_load, _test_sizes[2], _pack]  # for mmseg's inference_model
val_evaluator = test_evaluator = dict(type='IoUMetric', iou_metrics=['mIoU'])
tta_model = dict(type='SegTTAModel')
_flips = [dict(type='RandomFlip', prob=p) for p in (0.0, 1.0)]
tta_pipeline = [_load, dict(type='TestTimeAug', transforms=[_test_sizes, _flips, [_truth], [_pack]])]
del _head, _load, _truth, _pack, _test_sizes, _augment, _flips

_not_decayed = ('norm', 'relative_position_bias_table', 'gate.bias', 'shortcut_scale', 'act.scale', 'act.bias')
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=6e-5, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys={name: dict(decay_mult=0.0) for name in _not_decayed}),
)
del _not_decayed
auto_scale_lr = dict(enable=None, base_batch_size=16)  # --data and --batch-size turn it on, unless it is False
train_cfg = dict(type='IterBasedTrainLoop', max_iters=160000, val_interval=16000)
param_scheduler = [
    dict(type='LinearLR', by_epoch=False, start_factor=1e-6, end=1500),
    dict(type='PolyLR', by_epoch=False, power=1.0, eta_min=0.0, begin=1500, end=160000),
]

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=8000, max_keep_ckpts=3),
    visualization=dict(type='SegVisualizationHook'),
)
log_processor = dict(by_epoch=False)
visualizer = dict(type='SegLocalVisualizer', name='visualizer', vis_backends=[dict(type='LocalVisBackend')])
