"""Finding masks among drawings, scans and other images that are as flat as masks are: by whose outlines they follow."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import Hashable, Iterator, Mapping, Sequence

import numpy as np
from PIL import Image, ImageFilter

from .appearance import FLAT, by_folder_and_type
from .image_info import grey_of, map_files
from .images import read_label_map, read_raster
from .names import stem_of

_MIN_PAIRS, _MAX_PAIRS = 3, 6  # of namesakes, that are opened for two series
_MAX_KINDS, _MAX_RIVALS, _MAX_COMPARISONS = 3, 3, 48
_MIN_CONTRAST = 2  # along most of a mask's outlines: in its image, against another image

_Series = Mapping[Hashable, Path]  # files that are named alike, by what tells them apart


def _series(images: Sequence[Path]) -> Iterator[_Series]:
    """Yields the files of each folder and type. Those that are named as 1_scan and 1_truth are two series."""
    for group in by_folder_and_type(images):
        kinds: dict[str, dict[Hashable, Path]] = defaultdict(dict)
        for path in group:
            stem = stem_of(path.name)
            kinds[re.sub(r'\d+', '', stem)][tuple(re.findall(r'\d+', stem))] = path
        if len(kinds) <= _MAX_KINDS:
            yield from kinds.values()
        else:
            yield {stem_of(path.name): path for path in group}


def _outlines(labels: np.ndarray) -> np.ndarray:
    return (labels[1:, 1:] != labels[1:, :-1]) | (labels[1:, 1:] != labels[:-1, 1:])


def _contrast(grey: Image.Image, outlines: np.ndarray) -> np.ndarray:
    """Returns how much an image changes at each pixel of these outlines, or right beside it."""
    values = np.asarray(grey.resize((outlines.shape[1] + 1, outlines.shape[0] + 1)), np.float32)
    change = np.abs(values[1:, 1:] - values[1:, :-1]) + np.abs(values[1:, 1:] - values[:-1, 1:])
    return np.asarray(Image.fromarray(change).filter(ImageFilter.MaxFilter(3)))[outlines]


def _are_masks(pairs: Sequence[tuple[Path, Path]]) -> bool:
    """Returns whether the first file of each pair is plainer than the second, and follows the edges of that one."""
    masks, images = ([read_label_map(pair[0]) for pair in pairs], [read_raster(pair[1]).pixels for pair in pairs])
    if any(mask.shape != image.shape[:2] for mask, image in zip(masks, images)):
        return False
    greys = [grey_of(image) for image in images]
    as_masks = [grey_of(read_raster(pair[0]).pixels) for pair in pairs]
    tones = [np.unique(np.concatenate([np.unique(np.asarray(x)) for x in each])) for each in (as_masks, greys)]
    if (len(tones[0]), tones[0].sum()) >= (len(tones[1]), tones[1].sum()):
        return False
    fits = [
        np.mean(_contrast(greys[number], outlines) > _MIN_CONTRAST * _contrast(greys[number - 1], outlines)) > 0.5
        for number, outlines in enumerate(map(_outlines, masks))
        if outlines.any()
    ]
    return bool(sum(fits) >= max(_MIN_PAIRS - 1, len(fits) / 2))


def find_outlining_masks(root: Path, images: Sequence[Path], looks: Mapping[Path, str]) -> list[Path]:
    """Returns the flat images whose outlines follow the edges of their namesakes. It opens a few of each folder."""
    all_series = [series for series in _series(images) if len(series) >= _MIN_PAIRS]
    holders = defaultdict(list)
    for series in all_series:
        for key in series:
            holders[key].append(series)
    suspects: list[_Series] = []
    samples: list[list[tuple[Path, Path]]] = []
    for series in all_series:
        flat = list(islice((key for key, path in series.items() if looks[path] == FLAT), _MAX_PAIRS))
        for other in islice((x for x in holders[flat[0]] if x is not series), _MAX_RIVALS) if flat else ():
            pairs = [(root / series[key], root / other[key]) for key in flat if key in other]
            if len(pairs) >= _MIN_PAIRS and len(samples) < _MAX_COMPARISONS:
                suspects.append(series)
                samples.append(pairs)
    verdicts = map_files(_are_masks, samples, 'sets of images, to tell drawings from masks')
    return sorted({path for series, verdict in zip(suspects, verdicts) if verdict is True for path in series.values()})
