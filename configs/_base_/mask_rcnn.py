"""Mask R-CNN with an FPN, on GVT-Tiny."""


def _pooling(size):
    layer = dict(type='RoIAlign', output_size=size, sampling_ratio=0)
    return dict(type='SingleRoIExtractor', roi_layer=layer, out_channels=256, featmap_strides=[4, 8, 16, 32])


def _targets(positive, negative, least, samples, fraction, **sampler):
    thresholds = dict(pos_iou_thr=positive, neg_iou_thr=negative, min_pos_iou=least)
    return dict(
        assigner=dict(type='MaxIoUAssigner', match_low_quality=True, **thresholds),
        sampler=dict(type='RandomSampler', num=samples, pos_fraction=fraction, **sampler),
        pos_weight=-1,
    )


def _proposals(before_nms):
    return dict(nms_pre=before_nms, max_per_img=1000, min_bbox_size=0, nms=dict(type='nms', iou_threshold=0.7))


model = dict(
    type='MaskRCNN',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        bgr_to_rgb=True,
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        pad_size_divisor=32,
        pad_mask=True,
    ),
    backbone=dict(type='GVTBackbone', drop_path_rate=0.2, init_cfg=dict(type='Inherit')),
    neck=dict(type='FPN', in_channels=[128, 256, 512, 1024], out_channels=256, num_outs=5),
    rpn_head=dict(
        type='RPNHead',
        in_channels=256,
        feat_channels=256,
        anchor_generator=dict(type='AnchorGenerator', strides=[4, 8, 16, 32, 64], scales=[8], ratios=[0.5, 1.0, 2.0]),
        loss_bbox=dict(type='L1Loss'),
    ),
    roi_head=dict(
        type='StandardRoIHead',
        bbox_roi_extractor=_pooling(7),
        bbox_head=dict(type='Shared2FCBBoxHead', num_classes=80, loss_bbox=dict(type='L1Loss')),
        mask_roi_extractor=_pooling(14),
        mask_head=dict(type='FCNMaskHead', num_classes=80),
    ),
    train_cfg=dict(
        rpn=dict(_targets(0.7, 0.3, 0.3, 256, 0.5, add_gt_as_proposals=False), allowed_border=-1),
        rpn_proposal=_proposals(2000),
        rcnn=dict(_targets(0.5, 0.5, 0.5, 512, 0.25, add_gt_as_proposals=True), mask_size=28),
    ),
    test_cfg=dict(
        rpn=_proposals(1000),
        rcnn=dict(score_thr=0.05, nms=dict(type='nms', iou_threshold=0.5), max_per_img=100, mask_thr_binary=0.5),
    ),
)
