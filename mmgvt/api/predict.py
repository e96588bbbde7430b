"""`api.predict`, which writes overlays and JSON files for images and videos, or a labelled data set."""

from __future__ import annotations

import json
import os
import signal
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Union

import numpy as np
from PIL import Image

from ..data.formats.base import CLASSIFICATION
from ..data.io.names import is_image, printable
from ..errors import InputError
from ..mm.config import ConfigSource, Overrides
from ..mm.predictor import Predictor, files_in
from ..mm.tasks.detection import finds_masks
from ..results import Result
from ..results.datasets import WRITERS, DatasetWriter
from ..utils import files
from ..utils.overlap import read_ahead, writing_behind
from ..utils.progress import track
from ..utils.sharing import public_name
from ..utils.stopping import SIGNAL_EXIT_BASE, StopRequest, stop_requests
from ..viz.video import Frame, Video, is_video, writing_video

SUMMARY, OVERLAY, LABELS = '.json', '.overlay.jpg', '.labels.png'  # each follows the image's whole name
FRAMES, VIDEO_OVERLAY = '.jsonl', '.overlay.mp4'
_MASK_FOLDERS = ('SegmentationClass', 'SegmentationObject')

Paths = Union[str, Path, Sequence[Union[str, Path]]]


class Predictions(NamedTuple):
    """The files that were written, and the reason for each image or video that failed."""

    written: list[Path]
    failed: dict[Path, str]


def predict(
    config: ConfigSource,
    checkpoint: Paths | None = None,
    images: Paths | None = None,
    *,
    out: str | Path = 'predictions',
    save_as: str | None = None,
    score_thr: float | None = None,
    size: int | None = None,
    device: str | None = None,
    amp: bool | None = None,
    cfg_options: Overrides = None,
) -> Predictions:
    """Writes an overlay and a JSON file below `out` for each of `images`, which are images, videos and folders.

    With `save_as`, which is 'coco', 'yolo', 'labelme' or 'masks', it writes the images and their predicted labels as a
    data set instead. With a work folder or a published file, the checkpoint is left out: `predict(run, images)`.
    """
    if images is None:
        checkpoint, images = None, checkpoint or []
    if save_as not in (None, *WRITERS):
        raise InputError(f'save_as must be one of {", ".join(WRITERS)}, not {save_as!r}')
    paths, out = _list_inputs([images] if isinstance(images, (str, Path)) else images), Path(out).expanduser()
    options: dict[str, Any] = dict(device=device, score_thr=score_thr, size=size, amp=amp, cfg_options=cfg_options)
    predictor = Predictor(config, str(checkpoint) if checkpoint else None, **options)
    with stop_requests() as stop:
        if save_as:
            done = _save_dataset(predictor, paths, WRITERS[save_as](out, paths, predictor.classes), stop)
        else:
            done = _save_overlays(predictor, paths, out, stop)
    if stop.signal:
        print(f'\nStopped. The results so far are kept: {len(done.written):,} file(s) in {out}.', file=sys.stderr)
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(SIGNAL_EXIT_BASE + stop.signal)
    return done


def _save_overlays(predictor: Predictor, paths: Sequence[Path], out: Path, stop: StopRequest) -> Predictions:
    image_suffixes = [SUMMARY, OVERLAY, *([LABELS] if predictor.task.has_label_maps else [])]
    targets = {
        path: [out / f'{name}{suffix}' for suffix in ([FRAMES, VIDEO_OVERLAY] if is_video(path) else image_suffixes)]
        for path, name in zip(paths, files.relative_to_common_folder(paths))
    }
    files.require_writable(target for each in targets.values() for target in each)
    if replaced := sum(each[0].exists() for each in targets.values()):
        print(f'{out} holds earlier results for {replaced:,} of these names, which will be replaced.', file=sys.stderr)
    written: list[Path] = []

    def write(path: Path, result: Result | None) -> None:
        own = targets[path]
        for target in _write_video(predictor, path, own, stop) if result is None else _write_image(path, result, own):
            written.append(target)  # one by one, since a later step may raise

    return Predictions(written, _predict_each(predictor, paths, write, stop))


def _is_a_result(file: Path) -> bool:
    """Returns whether the file is an overlay or a mask that an earlier prediction wrote."""
    is_mask = file.parent.name in _MASK_FOLDERS and file.suffix == '.png'
    return is_mask or file.name.endswith((OVERLAY, LABELS, VIDEO_OVERLAY))


def _list_inputs(given: Sequence[str | Path]) -> list[Path]:
    paths = []
    for path in (Path(os.path.abspath(os.path.expanduser(name))) for name in given):
        if path.is_dir():
            inside = files_in(path, lambda file: is_image(file) or is_video(file), 'images or videos')
            paths += [file for file in inside if not _is_a_result(file)]
        else:
            paths.append(path)
    if not paths:
        raise InputError(f'There are no images or videos in {", ".join(map(str, given)) or "the arguments"}')
    return list(dict.fromkeys(paths))


def _predict_each(
    predictor: Predictor, paths: Sequence[Path], write: Callable[[Path, Any], None], stop: StopRequest
) -> dict[Path, str]:
    """Calls `write` with each image's result, or with None for a video. Returns the reason for each file that failed.

    Other threads read the next image and write the last result while the model runs.
    """
    failed = {}

    def attempt(path: Path, work: Callable[..., Any], *arguments: object) -> Any:
        try:
            return work(*arguments)
        except Exception as error:  # one bad file must not lose the rest
            failed[path] = str(error)

    loading = read_ahead(None if is_video(path) else attempt(path, predictor.load, path) for path in paths)
    with closing(loading), writing_behind() as start:
        for path, loaded in zip(track(paths, f'Predicting {len(paths)} file(s)'), loading):
            if stop.signal:
                break
            if is_video(path):
                start(lambda: None)  # waits, so that the files are written in order
                attempt(path, write, path, None)
            elif loaded and (result := attempt(path, next, predictor.stream_loaded([loaded]))) is not None:
                start(partial(attempt, path, write, path, result))
    return {path: failed[path] for path in paths if path in failed}


def _save_dataset(predictor: Predictor, paths: Sequence[Path], writer: DatasetWriter, stop: StopRequest) -> Predictions:
    if predictor.task.name == CLASSIFICATION:
        raise InputError(f"--save-as {writer.name} cannot hold a classifier's results. It takes objects and regions.")
    if video := next(filter(is_video, paths), None):
        raise InputError(f'--save-as {writer.name} cannot hold the video {video}. Save its frames as images first.')
    is_segmentor = predictor.task.has_label_maps
    writer.check_model(is_segmentor, is_segmentor or finds_masks(predictor.model))
    try:
        failed = _predict_each(predictor, paths, writer.add, stop)
    finally:
        writer.finish()  # so that even a second Ctrl-C leaves a whole data set of the images so far
    for change, count in writer.changes.items():
        print(f'{count:,} object(s) {change}.', file=sys.stderr)
    return Predictions(writer.written, failed)


def _write_image(path: Path, result: Any, targets: Sequence[Path]) -> Iterator[Path]:
    """Writes an image's files, and yields each once it is there."""
    summary = json.dumps(dict(image=printable(public_name(path)), **result.to_dict()), indent=1)
    writers = (
        lambda file: file.write_text(summary),
        lambda file: file.write_bytes(result.jpeg()),
        lambda file: Image.fromarray(result.labels).save(file),
    )
    for target, write in zip(targets, writers):
        with files.output(target) as unfinished:
            write(unfinished)
        yield target


def _write_video(predictor: Predictor, path: Path, targets: Sequence[Path], stop: StopRequest) -> Iterator[Path]:
    """Writes a video's files, and yields them. A damaged video then raises, after the results of its other frames."""
    video, count = Video(path), 0
    with ExitStack() as stack:
        lines_path, overlay_path = (stack.enter_context(files.output(target)) for target in targets)
        lines = stack.enter_context(open(lines_path, 'w'))
        add_frame = stack.enter_context(writing_video(overlay_path, video.rate))

        def write(index: int, seconds: float, result: Result) -> None:
            print(json.dumps(dict(frame=index, seconds=seconds, **result.to_dict())), file=lines)
            add_frame(Frame(seconds, np.asarray(result.draw())))

        frames = stack.enter_context(closing(read_ahead(track(video, f'The frames of {printable(path.name)}'))))
        start = stack.enter_context(writing_behind())
        for count, (seconds, pixels) in enumerate(frames, 1):
            start(partial(write, count - 1, seconds, predictor(pixels)))
            if stop.signal:
                break
        if not count:
            raise InputError('it has no frame that can be read')
    yield from targets
    if video.damage:
        raise InputError(f'{video.damage}. The results of {count:,} frames were written.')
