"""Counts each shipped config's memory on one GPU, with no GPU: python benchmarks/gpu_memory.py [CONFIG...]

It adds the weights, their gradients, AdamW's state, and all that the largest batch saves for the backward pass. It
leaves out what lives only within a layer, the losses, the allocator's slack and CUDA's own context.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from gpu_model.counting import CountingGPU
from gpu_model.pretend import pretending
from gpu_model.self_test import assume_self_test_passed
from mmengine.config import Config
from mmengine.registry import MODELS, init_default_scope
from torch import Tensor, nn

from mmgvt.mm.config import load_config

CONFIGS = Path(__file__).parents[1] / 'configs'
USUAL = ['mask_rcnn/*1x*.py', 'cascade_mask_rcnn/*.py', 'upernet/*512.py', 'imagenet/*.py']  # the rest repeat these
SIZES = dict(mmdet=(800, 1344), mmseg=(512, 512), mmpretrain=(224, 224))
BYTES_FOR_A_WEIGHT = 16  # itself, its gradient and AdamW's two moments


class Layers(nn.Module):
    """Runs every layer that training does. A detector's heads get as many regions as their samplers can give."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg, self.model = cfg, MODELS.build(cfg.model)

    def _regions(self, head: nn.Module, extractor: dict, count: int) -> Tensor:
        side = extractor['roi_layer']['output_size']
        out = head(torch.empty(count, extractor['out_channels'], side, side, device='cuda', requires_grad=True))
        return out[0] if isinstance(out, tuple) else out

    def forward(self, images: Tensor) -> list[Tensor]:
        model, maps = self.model, self.model.extract_feat(images)
        if self.cfg.default_scope == 'mmpretrain':
            return [model.head(maps)]
        if self.cfg.default_scope == 'mmseg':
            return [model.decode_head(maps), model.auxiliary_head(maps)]
        outputs, settings, stages = model.rpn_head(maps)[0], self.cfg.model.roi_head, self.cfg.model.train_cfg.rcnn
        heads = model.roi_head.bbox_head, model.roi_head.mask_head
        for box_head, mask_head, stage in zip(*heads, stages) if isinstance(stages, list) else [(*heads, stages)]:
            boxes = len(images) * stage.sampler.num
            outputs.append(self._regions(box_head, settings.bbox_roi_extractor, boxes))
            outputs.append(
                self._regions(mask_head, settings.mask_roi_extractor, int(boxes * stage.sampler.pos_fraction))
            )
        return outputs


def main(names: list[str]) -> None:
    configs = {Path(name).stem: load_config(name) for name in names}
    print('| Config | Mixed precision, GB | With `with_cp`, GB | `--no-amp`, GB |\n|---|--:|--:|--:|')
    for name, cfg in configs.items():
        init_default_scope(cfg.default_scope)
        with torch.device('meta'):
            layers, figures = Layers(cfg), []
        with pretending(CountingGPU()) as gpu:
            assume_self_test_passed()
            images = torch.empty(cfg.train_dataloader.batch_size, 3, *SIZES[cfg.default_scope], device='cuda')
            weights = BYTES_FOR_A_WEIGHT * sum(weight.numel() for weight in layers.to_empty(device='cuda').parameters())
            for dtype, with_cp in (torch.bfloat16, False), (torch.bfloat16, True), (None, False):
                for stage in layers.model.backbone.stages:
                    stage.with_cp = with_cp
                figures.append(weights + gpu.forward(layers, images, True, dtype)[1])
        print(f'| {name} | {" | ".join(f"{figure / 1e9:.1f}" for figure in figures)} |', flush=True)


if __name__ == '__main__':
    main(sys.argv[1:] or [str(path) for pattern in USUAL for path in sorted(CONFIGS.glob(pattern))])
