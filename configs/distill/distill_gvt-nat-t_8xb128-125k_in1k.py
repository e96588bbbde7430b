"""100 epochs of ImageNet-1K's images, at a total batch of 1024."""

_base_ = 'distill_gvt-nat-t_20k_own-images.py'

train_dataloader = dict(batch_size=128, num_workers=8, dataset=dict(data_root='data/imagenet'))
val_dataloader = test_dataloader = dict(dataset=dict(data_root='data/imagenet'))

optim_wrapper = dict(optimizer=dict(lr=1e-3, weight_decay=0.05))
auto_scale_lr = dict(enable=False, base_batch_size=1024)
train_cfg = dict(max_iters=125000, val_interval=2500)
param_scheduler = [
    dict(type='LinearLR', by_epoch=False, start_factor=0.01, end=6250),
    dict(type='CosineAnnealingLR', by_epoch=False, eta_min_ratio=0.01, begin=6250, end=125000),
]
default_hooks = dict(checkpoint=dict(interval=2500))
