"""Trains and validates six of the toolboxes' own configs on a GVT: python benchmarks/toolbox_models.py OUT

Only the backbone and the lists of channels are changed. Each takes two steps on generated pictures.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from mmengine.config import Config

from mmgvt import GVT
from mmgvt.data import synthetic
from mmgvt.mm.config import save_config
from mmgvt.network.architecture import Arch

CONFIGS = {
    'retinanet': ('mmdet', 'retinanet/retinanet_r50_fpn_1x_coco.py'),
    'dino': ('mmdet', 'dino/dino-4scale_r50_8xb2-12e_coco.py'),
    'mask2former': ('mmdet', 'mask2former/mask2former_r50_8xb2-lsj-50e_coco.py'),
    'mask2former-semantic': ('mmseg', 'mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py'),
    'segformer': ('mmseg', 'segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py'),
    'deeplabv3plus': ('mmseg', 'deeplabv3plus/deeplabv3plus_r50-d8_4xb4-80k_ade20k-512x512.py'),
}


def with_gvt(name: str, arch: Arch) -> Config:
    toolbox, path = CONFIGS[name]
    cfg = Config.fromfile(Path(str(find_spec(toolbox).origin)).parent / '.mim/configs' / path)
    model, widths = cfg.model, GVT(arch).out_channels
    cfg.custom_imports = dict(imports=['mmgvt'])
    model.backbone = dict(type='GVTBackbone', arch=arch)
    if name == 'retinanet':
        model.neck.in_channels = widths
    elif name == 'dino':
        model.backbone.out_indices, model.neck.in_channels = (1, 2, 3), widths[1:]
    elif name == 'mask2former':
        model.panoptic_head.in_channels = widths
    elif name == 'deeplabv3plus':
        model.backbone.output_stride, model.auxiliary_head.in_channels = 8, widths[2]
        model.decode_head.update(in_channels=widths[3], c1_in_channels=widths[0])
    else:
        model.decode_head.in_channels = widths
    return cfg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('out', type=Path)
    parser.add_argument('--arch', default='mini-matched')
    args = parser.parse_args()
    coco, ade = synthetic.generate(args.out / 'data', train=4, val=1)
    for name, (toolbox, _) in CONFIGS.items():
        save_config(with_gvt(name, args.arch), args.out / f'{name}.py')
        data = [coco] if toolbox == 'mmdet' else [ade, '--ignore-label', 0]
        flags = ['--data', *data, '--iters', 2, '--batch-size', 1, '--work-dir', args.out / name]
        start = time.perf_counter()
        command = [sys.executable, '-m', 'mmgvt', 'train', args.out / f'{name}.py', *flags]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        scores = [line.strip() for line in done.stdout.splitlines() if line.startswith('  Last')]
        print(f'{name}, {time.perf_counter() - start:.0f} s: {done.stderr[-2000:] if done.returncode else scores[0]}')


if __name__ == '__main__':
    main()
