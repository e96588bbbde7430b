"""Imagenette at 96x96, with the optimiser and the shape of the schedule that CIFAR-10 has."""

_base_ = 'cifar.py'

_load, _pack = dict(type='LoadImageFromFile'), dict(type='PackInputs')
_augment = [dict(type='RandomResizedCrop', scale=96, crop_ratio_range=(0.35, 1.0)), dict(type='RandomFlip', prob=0.5)]
_centre = [dict(type='ResizeEdge', scale=110), dict(type='CenterCrop', crop_size=96)]
train_dataloader = dict(batch_size=32, dataset=dict(pipeline=[_load, *_augment, _pack]))
val_dataloader = test_dataloader = dict(batch_size=32, dataset=dict(pipeline=[_load, *_centre, _pack]))
train_cfg = dict(val_interval=195)
