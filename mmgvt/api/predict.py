"""`api.predict`, which writes overlays and JSON files for images and videos."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Sequence, Union

import numpy as np
from PIL import Image

from ..data.io.folder import list_files
from ..data.io.names import is_image, printable
from ..errors import InputError
from ..mm.config import ConfigSource, Overrides
from ..mm.predictor import Predictor
from ..utils import files
from ..utils.progress import track
from ..utils.sharing import public_name
from ..viz.video import Video, is_video, writing_video

SUMMARY, OVERLAY, LABELS = '.json', '.overlay.jpg', '.labels.png'  # each follows the image's whole name
FRAMES, VIDEO_OVERLAY = '.jsonl', '.overlay.mp4'
_MIN_READABLE_FRAMES = 0.9  # of those that a video's header claims

Paths = Union[str, Path, Sequence[Union[str, Path]]]


class Predictions(NamedTuple):
    """The images and videos whose files were written, and the reason for each that failed."""

    written: list[Path]
    failed: dict[Path, str]


def predict(
    config: ConfigSource,
    checkpoint: Paths | None = None,
    images: Paths | None = None,
    *,
    out: str | Path = 'predictions',
    score_thr: float | None = None,
    device: str | None = None,
    amp: bool | None = None,
    cfg_options: Overrides = None,
) -> Predictions:
    """Writes an overlay and a JSON file below `out` for each of `images`, which are images, videos and folders.

    With a work folder, the checkpoint may be left out: `predict(run, images)`.
    """
    if images is None:
        checkpoint, images = None, checkpoint or []
    paths = _list_inputs([images] if isinstance(images, (str, Path)) else images)
    stems = {path: Path(out, name) for path, name in zip(paths, files.relative_to_common_folder(paths))}
    options: dict[str, Any] = dict(device=device, score_thr=score_thr, amp=amp, cfg_options=cfg_options)
    predictor = Predictor(config, str(checkpoint) if checkpoint else None, **options)
    image_suffixes = [SUMMARY, OVERLAY, *([LABELS] if predictor.task.has_label_maps else [])]
    for path, stem in stems.items():
        suffixes = [FRAMES, VIDEO_OVERLAY] if is_video(path) else image_suffixes
        files.require_writable(Path(f'{stem}{suffix}') for suffix in suffixes)
    failed = {}
    for path in track(paths, f'Predicting {len(paths)} file(s)'):
        try:
            (_write_video if is_video(path) else _write_image)(predictor, path, stems[path])
        except Exception as error:  # one bad file must not lose the rest
            failed[path] = str(error)
    return Predictions([path for path in paths if path not in failed], failed)


def _list_inputs(given: Sequence[str | Path]) -> list[Path]:
    paths = []
    for path in (Path(os.path.abspath(name)) for name in given):
        inside = (file for file in list_files(path) if is_image(file) or is_video(file)) if path.is_dir() else [Path()]
        paths += [path / file for file in inside if not file.name.endswith((OVERLAY, LABELS, VIDEO_OVERLAY))]
    if not paths:
        raise InputError(f'There are no images or videos in {", ".join(map(str, given)) or "the arguments"}')
    return list(dict.fromkeys(paths))


def _write_image(predictor: Predictor, path: Path, stem: Path) -> None:
    result = predictor(path)
    summary = dict(image=printable(public_name(path)), **result.to_dict())
    files.write_text(Path(f'{stem}{SUMMARY}'), json.dumps(summary, indent=1))
    if predictor.task.has_label_maps:
        with files.output(Path(f'{stem}{LABELS}')) as partial:
            Image.fromarray(result.labels).save(partial)
    with files.output(Path(f'{stem}{OVERLAY}')) as partial:
        partial.write_bytes(result.jpeg())


def _write_video(predictor: Predictor, path: Path, stem: Path) -> None:
    video, frames = Video(path), 0
    with ExitStack() as stack:
        lines = stack.enter_context(open(stack.enter_context(files.output(Path(f'{stem}{FRAMES}'))), 'w'))
        target = stack.enter_context(files.output(Path(f'{stem}{VIDEO_OVERLAY}')))
        add_frame = stack.enter_context(writing_video(target, video.rate))
        for result in predictor.stream(track(video, f'The frames of {path.name}')):
            print(json.dumps(dict(frame=frames, seconds=frames / video.rate, **result.to_dict())), file=lines)
            add_frame(np.asarray(result.draw()))
            frames += 1
        if not frames:
            raise InputError('it has no frame that can be read')
    if frames < _MIN_READABLE_FRAMES * video.frames:
        raise InputError(f'only {frames} of its {video.frames} frames could be read. Their results were written.')
