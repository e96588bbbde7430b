"""The `diversity` command, which measures and draws how much a backbone's channels differ."""

from __future__ import annotations

import json
from itertools import repeat
from pathlib import Path
from typing import Callable, List, Mapping, NamedTuple, Tuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..analysis import diversity as analysis
from ..analysis.cost import IMAGENET_SIZE
from ..data.io.folder import list_files
from ..data.io.names import is_image
from ..errors import InputError
from ..network import GVT, presets
from ..pretrain.normalizer import Normalizer
from ..utils.files import require_writable, write_text
from ..utils.progress import track
from ..weights import load_weights
from ..weights.work_dir import is_run

Observer = Callable[[Tensor], Tuple[List[Tensor], List[Tensor]]]  # from images to feature maps and gates

_JSON, _MAPS, _GATES = 'diversity.json', 'feature_maps.png', 'gates.png'


class StageDiversity(NamedTuple):
    """Holds the paper's Eq. 13 for all of a stage's channels and for each group's, averaged over the images."""

    all: float
    groups: list[float]


@torch.no_grad()
def diversity(
    model: str | Path,
    images: str | Path,
    *,
    checkpoint: str | Path | None = None,
    size: tuple[int, int] = IMAGENET_SIZE,
    out: str | Path = 'diversity',
    settings: Mapping[str, object] | None = None,
) -> list[StageDiversity]:
    """Measures a preset, a config or `timm:NAME` on the folder `images`, and writes JSON and plots to `out`."""
    folder, out = Path(images), Path(out)
    paths = [folder / path for path in list_files(folder) if is_image(path)] if folder.is_dir() else []
    if not paths:
        raise InputError(f'{folder} is not a folder with images')
    require_writable(out / name for name in (_JSON, _MAPS, _GATES))
    observe, groups = _observer(str(model), checkpoint, settings or {})
    scores: list[Tensor] = []
    mean_gates: list[Tensor] = []  # each gate's mean over the images
    for path in track(paths, f'Measuring {len(paths)} images'):
        image = _read_crop(path, size)
        maps, gates = observe(Normalizer()(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]))
        if not scores:
            analysis.draw_maps(image, [features[0] for features in maps], groups, out / _MAPS)
        scores.append(torch.cat([analysis.by_group(features, groups) for features in maps]))
        mean_gates = [total + gate[0] / len(paths) for total, gate in zip(mean_gates or repeat(torch.zeros(())), gates)]
    if mean_gates:
        analysis.draw_gates(mean_gates, groups, out / _GATES)
    stages = [StageDiversity(overall, parts) for overall, *parts in torch.stack(scores).mean(0).tolist()]
    write_text(out / _JSON, json.dumps(dict(images=len(paths), stages=[s._asdict() for s in stages]), indent=1))
    return stages


def _observer(model: str, checkpoint: str | Path | None, settings: Mapping) -> tuple[Observer, int]:
    """Returns a function that gives the feature maps and gates of `model`, and its number of groups."""
    if model.startswith('timm:'):
        if checkpoint:
            raise InputError('A timm baseline brings its own weights: leave out --checkpoint')
        import timm

        baseline = timm.create_model(model[len('timm:') :], pretrained=True, features_only=True).eval()
        channels_last = 'NHWC' in str(getattr(baseline, 'output_fmt', ''))
        return lambda images: ([x.permute(0, 3, 1, 2) if channels_last else x for x in baseline(images)], []), 1
    if presets.is_preset(model):
        network = GVT(model, **settings).eval()
    else:
        from ..mm.config import load_config
        from ..mm.model import build_model

        network = build_model(load_config(model, settings)).backbone
        checkpoint = checkpoint or (model if is_run(model) else None)
    if not isinstance(network, GVT) or network.in_channels != 3:
        raise InputError(f'{model} does not have a GVT backbone for colour images')
    print(load_weights(network, checkpoint) if checkpoint else 'No --checkpoint: the weights are RANDOM')
    return lambda images: analysis.observe(network, images), network.architecture.grouping.groups


def _read_crop(path: Path, size: tuple[int, int]) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.fit(ImageOps.exif_transpose(image).convert('RGB'), size[::-1])
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error}') from error
