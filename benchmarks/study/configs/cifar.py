"""One epoch of CIFAR-10. At 48x48 the stages are 12, 6, 3 and 2 tokens wide, so that local and global differ."""

_base_ = '../../../configs/_base_/imagenet.py'

data_preprocessor = dict(num_classes=10)
model = dict(head=dict(num_classes=10), train_cfg=None)


def _loader(*steps):
    pipeline = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=48), *steps, dict(type='PackInputs')]
    return dict(batch_size=64, num_workers=0, dataset=dict(_delete_=True, type='CustomDataset', pipeline=pipeline))


train_dataloader = _loader(dict(type='RandomFlip', prob=0.5))
val_dataloader = test_dataloader = _loader()
val_evaluator = test_evaluator = dict(topk=(1,))

optim_wrapper = dict(optimizer=dict(lr=1e-3, fused=True))
auto_scale_lr = None
train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=780, val_interval=780)
param_scheduler = [
    dict(type='LinearLR', by_epoch=False, start_factor=0.01, end=78),
    dict(type='CosineAnnealingLR', by_epoch=False, eta_min_ratio=0.01, begin=78, end=780),
]
default_hooks = dict(logger=dict(interval=26), checkpoint=dict(interval=780))
log_processor = dict(window_size=26)
