_base_ = 'coco.py'

train_cfg = dict(max_epochs=36)
param_scheduler = [
    dict(type='LinearLR', by_epoch=False, start_factor=0.001, end=500),
    dict(type='MultiStepLR', milestones=[27, 33], gamma=0.1),
]
