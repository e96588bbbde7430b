"""Writes what the bundle's training runs need into the current folder: data, four configs and a random donor."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from mmengine.config import Config

from mmgvt import GVT
from mmgvt.data import synthetic
from mmgvt.mm.config import load_config, save_config
from mmgvt.mm.config_nodes import dicts_in

# For each model: the shipped configs with GVT-Tiny and with Swin-T.
CONFIGS = {
    'mask-rcnn': ('mask-rcnn_gvt-nat-t_fpn_1x_coco', 'mask-rcnn_swin-t_fpn_1x_coco'),
    'upernet': ('upernet_gvt-nat-t_8xb2-160k_ade20k-512x512', 'upernet_swin-t_8xb2-160k_ade20k-512x512'),
}
SIDE = 640  # of the generated images
TRAINING_IMAGES, VALIDATION_IMAGES = 64, 4
SHRINK = 8  # what a small run divides every size by
SMALL_COUNTS = dict(nms_pre=100, max_per_img=10, num=16)


def with_the_toolboxes_swin(cfg: Config) -> Config:
    """Replaces our Swin-T by mmdet's or mmseg's own, whose default arguments are Swin-T's."""
    cfg.model.backbone = dict(type='SwinTransformer', drop_path_rate=cfg.model.backbone.drop_path_rate)
    return cfg


def validate_and_save_once(cfg: Config) -> None:
    """Moves validation and the checkpoint to the schedule's end, where --iters keeps them."""
    length = cfg.train_cfg.get('max_epochs') or cfg.train_cfg.max_iters
    cfg.train_cfg.val_interval = cfg.default_hooks.checkpoint.interval = length


def shrink(cfg: Config) -> None:
    """Keeps the model, but gives it small images and few proposals."""
    for node in {id(node): node for node in dicts_in(cfg._cfg_dict)}.values():
        node.update({key: min(node[key], count) for key, count in SMALL_COUNTS.items() if key in node})
        for key in {'scale', 'crop_size', 'size'} & set(node):
            node[key] = tuple(side // SHRINK for side in node[key])
        if node.get('type') == 'RandomChoiceResize':
            node['scales'] = [tuple(side // SHRINK for side in scale) for scale in node['scales']]
        if 'num_workers' in node:
            node.update(num_workers=0, persistent_workers=False)


def main(small: bool, log_interval: int) -> None:
    synthetic.generate(Path('data'), TRAINING_IMAGES, VALIDATION_IMAGES, SIDE // SHRINK if small else SIDE)
    for model, (gvt, swin) in CONFIGS.items():
        for backbone, cfg in ('gvt', load_config(gvt)), ('swin', with_the_toolboxes_swin(load_config(swin))):
            validate_and_save_once(cfg)
            cfg.default_hooks.logger.interval = cfg.log_processor.window_size = log_interval
            cfg.randomness = dict(seed=0)  # so that both backbones see the same sizes
            if small:
                shrink(cfg)
            save_config(cfg, Path(f'{model}_{backbone}.py'))
    torch.save(GVT('swin-tiny').state_dict(), 'donor.pth')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--small', action='store_true', help='for a CPU')
    parser.add_argument('--log-interval', type=int, required=True, help='the steps that each logged time averages')
    main(**vars(parser.parse_args()))
