"""Reading and writing the frames of a video with their times, by PyAV."""

from __future__ import annotations

from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from ..errors import InputError

VIDEO_SUFFIXES = frozenset(
    {'.mp4', '.m4v', '.mov', '.qt', '.3gp', '.3g2', '.f4v', '.flv', '.mkv', '.webm', '.avi', '.wmv', '.asf', '.ogv'}
    | {'.mpg', '.mpeg', '.m2v', '.vob', '.ts', '.mts', '.m2ts', '.mxf', '.dv', '.y4m', '.mjpg', '.mjpeg', '.dav'}
    | {'.h264', '.264', '.h265', '.265', '.hevc'}
)
_USUAL_RATE = Fraction(25)
_TICK = Fraction(1, 90_000)  # of a second, in which a written frame's time is counted
_WITH_DECLARED_LENGTH = ('mov', 'matroska', 'flv', 'asf')  # FFmpeg only estimates the length of other formats
_SLACK_SECONDS, _SLACK_FRAMES = 0.15, 1.5  # by which a whole file may end before its declared length


class Frame(NamedTuple):
    seconds: float  # since the first frame
    pixels: np.ndarray


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _upright_pixels(frame: Any) -> np.ndarray:
    """Returns a frame as a player shows it: in RGB bytes, or in 16 bits if it is grey and has so many."""
    pixels = frame.to_ndarray(format='gray16le' if frame.format.name.startswith('gray16') else 'rgb24')
    if (matrix := frame.side_data.get('DISPLAYMATRIX')) is None:  # by which a phone says how it was held
        return pixels
    x_from_x, y_from_x, _, x_from_y, y_from_y, *_ = np.frombuffer(matrix, np.int32).tolist()
    if abs(y_from_x) > abs(x_from_x):
        pixels, x_from_x, y_from_y = pixels.swapaxes(0, 1), x_from_y, y_from_x
    return pixels[:: -1 if y_from_y < 0 else 1, :: -1 if x_from_x < 0 else 1]


class Video:
    """A video file, which yields its frames once.

    Attributes:
        rate: The usual number of frames in a second.
        damage: Once the frames are read, what is wrong with the file, or '' if it is whole.
    """

    def __init__(self, path: Path) -> None:
        import av

        try:
            self._file = av.open(str(path.absolute()))
        except UnicodeDecodeError:  # of a title, in the releases of PyAV that have this argument
            self._file = av.open(str(path.absolute()), metadata_errors='replace')  # type: ignore[call-overload]
        except av.FFmpegError as error:
            raise InputError(f'it cannot be read as a video: {error.strerror}') from error
        if not self._file.streams.video:
            raise InputError('it holds no video stream')
        self._stream = self._file.streams.video[0]
        rate = self._stream.guessed_rate or _USUAL_RATE
        self.rate, self.damage = Fraction(rate.numerator, rate.denominator), ''

    def __length_hint__(self) -> int:
        return self._stream.frames

    def __iter__(self) -> Iterator[Frame]:
        start, seconds = 0, None
        with self._file:
            for frame in self._decode():
                stamp = frame.dts if self._file.format.name == 'avi' else frame.pts  # AVI stores no display times
                time = None if stamp is None else stamp * self._stream.time_base
                expected = 0 if seconds is None else seconds + 1 / self.rate
                if time is not None and (seconds is None or time - start < seconds):  # joined files restart the clock
                    start = time - expected
                seconds = expected if time is None else time - start
                yield Frame(float(seconds), _upright_pixels(frame))

    def _decode(self) -> Iterator[Any]:
        """Yields each frame that can be decoded, and notes any damage."""
        import av

        end, has_begun = 0.0, False
        try:
            for packet in self._file.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream is not self._stream:
                    continue
                has_begun |= packet.is_keyframe  # a recorded broadcast may begin between two key frames
                try:
                    frames: list[Any] = packet.decode()
                    is_sound = not any(each.is_corrupt for each in (packet, *frames))
                except av.FFmpegError:
                    frames, is_sound = [], False
                if has_begun and not is_sound:
                    self.damage = self.damage or f'it is damaged or cut short at {end:.1f} s'
                yield from frames
        except av.FFmpegError as error:
            self.damage = f'it cannot be read past {end:.1f} s: {error.strerror}'
        if end < (declared := self._declared_seconds()) - max(_SLACK_SECONDS, _SLACK_FRAMES / self.rate):
            self.damage = f'it is cut short, at {end:.1f} of {declared:.1f} s'

    def _declared_seconds(self) -> float:
        """Returns the length that the file's header gives, or 0."""
        import av

        if self._file.format.name == 'avi':
            return float(self._stream.frames * self._stream.time_base)
        is_declared = self._file.format.name.startswith(_WITH_DECLARED_LENGTH)
        return (self._file.duration or 0) / av.time_base if is_declared else 0


@contextmanager
def writing_video(path: Path, rate: Fraction | int) -> Iterator[Callable[[Frame], None]]:
    """Yields a function that adds an RGB frame to an H.264 file, at its own time. A failed write raises."""
    import av

    with av.open(str(path.absolute()), 'w') as file:
        stream = file.add_stream('libx264', rate, options=dict(preset='veryfast'))
        stream.codec_context.time_base, last = _TICK, -1

        def add(frame: Frame) -> None:
            nonlocal last
            if last < 0:
                stream.height, stream.width = frame.pixels.shape[:2]
                # More players take halved colour resolution, but that needs even sides.
                stream.pix_fmt = 'yuv444p' if stream.height % 2 or stream.width % 2 else 'yuv420p'
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame.pixels), 'rgb24')
            picture.pts = last = max(last + 1, round(frame.seconds / _TICK))
            picture.time_base = _TICK
            file.mux(stream.encode(picture))

        yield add
        if last >= 0:
            file.mux(stream.encode())
