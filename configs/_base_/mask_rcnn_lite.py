"""Mask R-CNN with an FPN and heads of a quarter of the usual width, which see fewer boxes."""

_base_ = 'mask_rcnn.py'

_proposals = dict(nms_pre=300, max_per_img=300)
model = dict(
    neck=dict(out_channels=64),
    rpn_head=dict(in_channels=64, feat_channels=64),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=64, roi_layer=dict(sampling_ratio=1)),
        bbox_head=dict(in_channels=64, fc_out_channels=256),
        mask_roi_extractor=dict(out_channels=64, roi_layer=dict(sampling_ratio=1)),
        mask_head=dict(in_channels=64, conv_out_channels=64),
    ),
    train_cfg=dict(rpn_proposal=_proposals, rcnn=dict(sampler=dict(num=128))),
    test_cfg=dict(rpn=_proposals),
)
del _proposals
