"""Cascade Mask R-CNN as Swin and NAT train it: box heads of four convolutions and one FC, with a GIoU loss."""

_base_ = 'mask_rcnn.py'


def _box_head(centre_std, size_std):
    return dict(
        type='ConvFCBBoxHead',
        num_classes=80,
        num_shared_convs=4,
        num_shared_fcs=1,
        norm_cfg=dict(type='SyncBN'),
        bbox_coder=dict(type='DeltaXYWHBBoxCoder', target_stds=[centre_std, centre_std, size_std, size_std]),
        reg_decoded_bbox=True,
        loss_bbox=dict(type='GIoULoss', loss_weight=10.0),
    )


def _targets(iou):
    thresholds = dict.fromkeys(('pos_iou_thr', 'neg_iou_thr', 'min_pos_iou'), iou)
    return dict(
        assigner=dict(type='MaxIoUAssigner', match_low_quality=False, **thresholds),
        sampler=dict(type='RandomSampler', num=512, pos_fraction=0.25, add_gt_as_proposals=True),
        mask_size=28,
        pos_weight=-1,
    )


model = _base_.model
model.type = 'CascadeRCNN'
model.rpn_head.loss_bbox = dict(type='SmoothL1Loss', beta=1 / 9)
model.roi_head.type = 'CascadeRoIHead'
model.roi_head.num_stages = 3
model.roi_head.stage_loss_weights = [1, 0.5, 0.25]
model.roi_head.bbox_head = [_box_head(0.1, 0.2), _box_head(0.05, 0.1), _box_head(0.033, 0.067)]
model.train_cfg.rpn.allowed_border = 0
model.train_cfg.rpn_proposal.max_per_img = 2000
model.train_cfg.rcnn = [_targets(0.5), _targets(0.6), _targets(0.7)]
