"""`predict`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple, Sequence

from PIL import Image

from .. import files
from ..data.drawing import JPEG_QUALITY, SCORE_THRESHOLD
from ..data.folder import list_files
from ..data.names import is_image
from ..errors import InputError
from ..mm.config import ConfigSource, Overrides, load_config
from ..mm.engine.outputs import below_common_folder
from ..mm.predictor import Predictor
from ..progress import track

SUMMARY, OVERLAY, LABELS = '.json', '.overlay.jpg', '.labels.png'  # each follows the image's whole name


class Predictions(NamedTuple):
    """The images whose files were written, and the reason for each that failed."""

    written: list[Path]
    failed: dict[Path, str]


def predict(
    config: ConfigSource,
    checkpoint: str | Path,
    images: str | Path | Sequence[str | Path],
    *,
    out: str | Path = 'predictions',
    score_thr: float = SCORE_THRESHOLD,
    device: str | None = None,
    cfg_options: Overrides = None,
) -> Predictions:
    """Writes a picture and a JSON file below `out` for each of `images`, which are files and folders."""
    paths = _expand([images] if isinstance(images, (str, Path)) else images)
    stems = {path: Path(out, name) for path, name in zip(paths, below_common_folder(paths))}
    predictor = Predictor(load_config(config, cfg_options), checkpoint, device)
    endings = [SUMMARY, OVERLAY, *([LABELS] if predictor.task.has_label_maps else [])]
    files.require_writable(Path(f'{stem}{ending}') for stem in stems.values() for ending in endings)
    failed = {}
    for path in track(paths, f'Predicting {len(paths)} images'):
        try:
            _write(predictor, path, stems[path], score_thr)
        except Exception as error:  # one bad image must not lose the rest
            failed[path] = str(error)
    return Predictions([path for path in paths if path not in failed], failed)


def _expand(given: Sequence[str | Path]) -> list[Path]:
    paths = []
    for path in (Path(os.path.abspath(name)) for name in given):
        inside = (file for file in list_files(path) if is_image(file)) if path.is_dir() else [Path()]
        paths += [path / file for file in inside if not file.name.endswith((OVERLAY, LABELS))]
    if not paths:
        raise InputError(f'There are no images in {", ".join(map(str, given))}')
    return list(dict.fromkeys(paths))


def _write(predictor: Predictor, path: Path, stem: Path, threshold: float) -> None:
    task, meta, sample = predictor.task, predictor.meta, predictor(path)
    height, width = sample.ori_shape
    result = dict(image=str(path), width=width, height=height, **task.summary(sample, meta, threshold))
    files.write_text(Path(f'{stem}{SUMMARY}'), json.dumps(result, indent=1))
    if task.has_label_maps:
        with files.output(Path(f'{stem}{LABELS}')) as partial:
            Image.fromarray(task.label_map(sample, meta)).save(partial)
    with files.output(Path(f'{stem}{OVERLAY}')) as partial:
        task.draw(path, sample, meta, threshold).save(partial, quality=JPEG_QUALITY)
