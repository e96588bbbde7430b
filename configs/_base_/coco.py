"""COCO instances, with Swin's augmentation and optimiser, on the 1x schedule."""

_base_ = 'runtime.py'
default_scope = 'mmdet'
data_root = 'data/coco/'

_load = dict(type='LoadImageFromFile')
_truth = dict(type='LoadAnnotations', with_bbox=True, with_mask=True)
_any_size = dict(type='RandomChoiceResize', scales=[(side, 1333) for side in range(480, 801, 32)], keep_ratio=True)
_zoom = [
    dict(type='RandomChoiceResize', scales=[(side, 4200) for side in (400, 500, 600)], keep_ratio=True),
    dict(type='RandomCrop', crop_type='absolute_range', crop_size=(384, 600), allow_negative_crop=True),
]
_pack = dict(
    type='PackDetInputs',
    meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'flip_direction'),
)
_test_sizes = [dict(type='Resize', scale=(side * 5 // 3, side), keep_ratio=True) for side in (640, 800, 960)]

train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    persistent_workers=True,
    sampler=dict(type='DefaultSampler', shuffle=True),
    batch_sampler=dict(type='AspectRatioBatchSampler'),
    dataset=dict(
        type='CocoDataset',
        data_root=data_root,
        ann_file='annotations/instances_train2017.json',
        data_prefix=dict(img='train2017/'),
        filter_cfg=dict(filter_empty_gt=True, min_size=32),
        pipeline=[
            _load,
            _truth,
            dict(type='RandomFlip', prob=0.5),
            dict(type='RandomChoice', transforms=[[_any_size], [*_zoom, _any_size]]),
            dict(type='PackDetInputs'),
        ],
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=2,
    persistent_workers=True,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='CocoDataset',
        data_root=data_root,
        ann_file='annotations/instances_val2017.json',
        data_prefix=dict(img='val2017/'),
        test_mode=True,
        pipeline=[_load, _test_sizes[1], _truth, _pack],
    ),
)
val_evaluator = test_evaluator = dict(
    type='CocoMetric', ann_file=f'{data_root}annotations/instances_val2017.json', metric=['bbox', 'segm']
)
tta_model = dict(type='MaskTTAModel')
tta_pipeline = [
    _load,
    dict(type='TestTimeAug', transforms=[_test_sizes, [dict(type='RandomFlip', prob=p) for p in (0.0, 1.0)], [_pack]]),
]
del _load, _truth, _any_size, _zoom, _pack, _test_sizes

_not_decayed = ('norm', 'relative_position_bias_table', 'gate.bias', 'shortcut_scale', 'act.scale', 'act.bias')
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={name: dict(decay_mult=0.0) for name in _not_decayed}),
)
del _not_decayed
auto_scale_lr = dict(enable=None, base_batch_size=16)  # --data and --batch-size turn it on, unless it is False
train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=12, val_interval=1)
param_scheduler = [
    dict(type='LinearLR', by_epoch=False, start_factor=0.001, end=500),
    dict(type='MultiStepLR', milestones=[8, 11], gamma=0.1),
]

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=50),
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=3),
    visualization=dict(type='DetVisualizationHook'),
)
log_processor = dict(window_size=50)
visualizer = dict(type='DetLocalVisualizer', name='visualizer', vis_backends=[dict(type='LocalVisBackend')])
