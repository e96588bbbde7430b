"""Measures how well each base block inherits: python benchmarks/inherit_presets.py IMAGES

For the smallest preset of each, it gives the held-out agreement with Swin-T of a linear readout of the random weights,
and of the inherited ones. It also gives the inherited network's largest activation, which float16 must hold.
"""

import sys
from contextlib import ExitStack

import torch

from mmgvt import GVT
from mmgvt.data.unlabelled import list_images
from mmgvt.pretrain.crops import folder_crops, load_center_crops
from mmgvt.pretrain.donor import SWIN_TINY, Donor
from mmgvt.pretrain.inherit import crops_needed, fit_readouts, fit_to_donor
from mmgvt.pretrain.normalizer import Normalizer

SMALLEST = dict(
    nat='mini-matched', caformer='mini-matched', **dict.fromkeys(('swin', 'biformer', 'stvit'), 'tiny-matched')
)
SIZE, EFFORT, SCORED = 128, 0.2, 24


def largest_activation(network: GVT, images: torch.Tensor) -> float:
    seen = []
    with ExitStack() as hooks:
        for module in (module for module in network.modules() if not list(module.children())):
            hooks.enter_context(module.register_forward_hook(lambda *call: seen.append(call[2].abs().max())))
        network(images)
    return float(max(seen))


@torch.no_grad()
def main(folder: str) -> None:
    splits, normalize = list_images(folder), Normalizer()
    crops = folder_crops(splits['train'], SIZE)
    scored = load_center_crops(splits['val'][:: len(splits['val']) // SCORED], SIZE)
    for block, arch in SMALLEST.items():
        torch.manual_seed(0)
        student = GVT(arch, block).eval()
        donor = Donor.for_student(student.architecture, SWIN_TINY)
        counts = crops_needed(student.architecture, SIZE, EFFORT)
        cells = []
        for fit, count in (fit_readouts, counts[-1]), (fit_to_donor, counts):
            maps = zip(fit(student, normalize, donor, crops, count), student(normalize(scored)), donor(scored))
            cells.append(', '.join(f'{readout.agreement(*pair).mean():.2f}' for readout, *pair in maps))
        print(
            f'| {block}, `{arch}` | {" | ".join(cells)} | {largest_activation(student, normalize(scored[:4])):.0f} |',
            flush=True,
        )


if __name__ == '__main__':
    main(sys.argv[1])
