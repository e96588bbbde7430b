"""Reading and writing the frames of a video, by OpenCV."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Callable, Iterator

import numpy as np

from ..data.io.names import printable
from ..errors import InputError

VIDEO_SUFFIXES = ('.mp4', '.m4v', '.mov', '.avi', '.mkv', '.webm', '.mpg', '.mpeg')
_USUAL_RATE = 25.0


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


@contextmanager
def _opencv_path(path: Path) -> Iterator[str]:
    """Yields a name by which OpenCV can open the file. A name that is not UTF-8 would crash it, and gets a link."""
    if printable(str(path)) == str(path):
        yield str(path)
        return
    with TemporaryDirectory() as folder:
        (link := Path(folder, f'video{path.suffix}')).symlink_to(path.absolute())
        yield str(link)


class Video:
    """A video file, which yields its frames once as RGB arrays. `frames` is the header's count, often an estimate."""

    def __init__(self, path: Path) -> None:
        import cv2

        with _opencv_path(path) as name:
            self._capture = cv2.VideoCapture(name)
        if not self._capture.isOpened():
            raise InputError('it is missing, or is no video that OpenCV can read')
        self.rate = self._capture.get(cv2.CAP_PROP_FPS) or _USUAL_RATE
        self.frames = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def __len__(self) -> int:
        return self.frames

    def __iter__(self) -> Iterator[np.ndarray]:
        try:
            while (frame := self._capture.read()[1]) is not None:
                yield frame[..., ::-1]
        finally:
            self._capture.release()


@contextmanager
def writing_video(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that adds an RGB frame to an MPEG-4 file."""
    import cv2

    writer = cv2.VideoWriter()

    def add(frame: np.ndarray) -> None:
        size = frame.shape[1], frame.shape[0]
        if not writer.isOpened() and not writer.open(name, cv2.VideoWriter.fourcc(*'mp4v'), rate, size):
            raise InputError(f'OpenCV cannot write a video of {size[0]}x{size[1]} pixels')
        writer.write(np.ascontiguousarray(frame[..., ::-1]))

    try:
        with _opencv_path(path) as name:
            yield add
    finally:
        writer.release()
