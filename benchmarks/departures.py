"""The figures in docs/architecture.md: python benchmarks/departures.py [CIFAR10_NPZ]

With CIFAR-10 (JPEGs packed as train_jpeg, train_offsets, train_y and likewise test_), it also trains with the gate
open and with the gate initialised as an ordinary layer.
"""

from __future__ import annotations

import io
import sys

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from mmgvt import GVT
from mmgvt.blocks import BLOCKS
from mmgvt.cost import classifier_cost
from mmgvt.layers.gate import GATE_OFFSET, Gate

STEPS, BATCH = 400, 64


def global_grid() -> None:
    for grid in 14, None:
        print(f'global_grid={grid}: {classifier_cost((800, 1280), global_grid=grid).macs / 1e9:.0f} GMACs at 800x1280')


@torch.no_grad()
def padding_drift() -> None:
    """How much the last feature map of a 448x448 image changes when a batch pads it to 448x672."""
    image = F.interpolate(torch.randn(1, 3, 56, 56), scale_factor=8, mode='bilinear')
    for settings in [dict(block=block) for block in BLOCKS] + [dict(arch='swin-tiny')]:
        torch.manual_seed(0)
        network = GVT(**settings).eval()
        alone, padded = network(image)[3], network(F.pad(image, (0, 224)))[3][..., :14]
        print(f'{settings}: padding changes the features by {(padded - alone).norm() / alone.norm():.0%}')


def _cifar(path: str, split: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    packed = np.load(path)
    jpegs, offsets = packed[f'{split}_jpeg'], packed[f'{split}_offsets']
    images = np.stack([Image.open(io.BytesIO(jpegs[a:b])) for a, b in zip(offsets, offsets[1 : count + 1])])
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 64 - 2, torch.from_numpy(packed[f'{split}_y'][:count]).long()


def gate(path: str) -> None:
    (images, labels), test = _cifar(path, 'train', STEPS * BATCH), _cifar(path, 'test', 2000)
    for start in 'open', 'ordinary':
        torch.manual_seed(0)
        arch = dict(embed_dims=32, depths=(2, 3, 7, 2), num_heads=(1, 1, 2, 4))
        network, head = GVT(arch, out_indices=3, drop_path_rate=0), torch.nn.Linear(256, 10)
        for module in network.modules():
            if isinstance(module, Gate) and start == 'ordinary':
                torch.nn.init.normal_(module.weight, std=0.02)
                torch.nn.init.constant_(module.bias, -GATE_OFFSET)
        optimiser = torch.optim.AdamW([*network.parameters(), *head.parameters()], weight_decay=0)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=STEPS)
        for x, y in zip(images.split(BATCH), labels.split(BATCH)):
            optimiser.zero_grad()
            F.cross_entropy(head(network(x)[0].mean((2, 3))), y).backward()
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            right = head(network.eval()(test[0])[0].mean((2, 3))).argmax(1) == test[1]
        print(f'{start} gate: {right.float().mean():.1%} of {len(right)} test images after {STEPS} steps')


if __name__ == '__main__':
    global_grid()
    padding_drift()
    if len(sys.argv) > 1:
        gate(sys.argv[1])
