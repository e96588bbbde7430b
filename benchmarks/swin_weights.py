"""Checks arch='swin-tiny' against timm's pretrained Swin-T: python benchmarks/swin_weights.py IMAGENET_SAMPLE

The folder holds val/ and meta/val.txt, whose lines are a file name and its 1000-class label.
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image

from mmgvt import GVT, load_weights

NAME = 'swin_tiny_patch4_window7_224.ms_in1k'


@torch.no_grad()
def main(folder: Path) -> None:
    theirs, ours = timm.create_model(NAME, pretrained=True).eval(), GVT('swin-tiny', out_indices=3).eval()
    print(load_weights(ours, f'hf-hub:timm/{NAME}'))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    samples = [line.rsplit(maxsplit=1) for line in (folder / 'meta/val.txt').read_text().splitlines()]
    right, difference = 0, 0.0
    for name, label in samples:
        image = transform(Image.open(folder / 'val' / name).convert('RGB'))[None]
        features = ours(image)[0].permute(0, 2, 3, 1)
        difference = max(difference, (features - theirs.forward_features(image)).abs().max().item())
        right += theirs.forward_head(features).argmax().item() == int(label)
    print(f"{right} of {len(samples)} right; the last feature map differs from timm's by at most {difference:.1e}")


if __name__ == '__main__':
    main(Path(sys.argv[1]))
