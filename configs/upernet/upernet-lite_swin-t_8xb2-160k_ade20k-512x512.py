"""UperNet with heads of an eighth of the usual width, on Swin-T."""

_base_ = 'upernet_swin-t_8xb2-160k_ade20k-512x512.py'

model = dict(decode_head=dict(channels=64), auxiliary_head=dict(channels=64))
