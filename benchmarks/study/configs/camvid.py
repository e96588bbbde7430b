"""The demo's UperNet, on CamVid at 128 pixels high. It is scored against the full-size labels."""

_base_ = '../../../configs/demo/upernet_gvt-nat-pico_shapes.py'

optim_wrapper = dict(optimizer=dict(fused=True))
train_cfg = dict(val_interval=250)
default_hooks = dict(checkpoint=dict(interval=1000))
