"""Tests in sliding windows, so that the network's memory does not grow with the image."""

_base_ = 'upernet_gvt-nat-t_8xb2-160k_ade20k-512x512.py'

model = dict(test_cfg=dict(mode='slide', crop_size=(512, 512), stride=(341, 341)))
