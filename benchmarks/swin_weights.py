"""Checks arch='swin-tiny' against timm's pretrained Swin-T: python benchmarks/swin_weights.py IMAGENET_SAMPLE

The folder holds val/ and meta/val.txt, whose lines are a file name and its 1000-class label.
"""

import statistics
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
    right, differences = 0, []
    for name, label in samples:
        image = transform(Image.open(folder / 'val' / name).convert('RGB'))[None]
        features, wanted = ours(image)[0].permute(0, 2, 3, 1), theirs.forward_features(image)
        differences.append((features - wanted).abs().max().item())
        right += theirs.forward_head(features).argmax().item() == int(label)
        if differences[-1] == max(differences):
            worst = image, wanted
    print(f'{right} of {len(samples)} right')
    print(f'Largest difference per image: median {statistics.median(differences):.1e}, worst {max(differences):.1e}')
    print(f'{sum(difference <= 1e-4 for difference in differences)} images are within 1e-4')
    exact = theirs.double().forward_features(worst[0].double())
    print(f"On the worst image, timm's own float32 is {(worst[1] - exact).abs().max():.1e} from its float64")
    print(
        f'In float64, we differ by {(ours.double()(worst[0].double())[0].permute(0, 2, 3, 1) - exact).abs().max():.1e}'
    )


if __name__ == '__main__':
    main(Path(sys.argv[1]))
