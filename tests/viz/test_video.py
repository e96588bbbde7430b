"""A video gives its frames upright and at their true times, says whether it is whole, and is written likewise."""

import resource
from fractions import Fraction

import numpy as np
import pytest

from mmgvt.errors import InputError
from mmgvt.viz.video import Frame, Video, is_video, writing_video

av = pytest.importorskip('av')
EVEN = [number / 10 for number in range(20)]
UNEVEN = EVEN[:10] + [5 + seconds for seconds in EVEN[:6]]


def clip(path, times=EVEN, codec='libx264', form='yuv420p', sound=0, **options):
    """Writes frames that grow brighter, with some noise."""
    random = np.random.default_rng(0)
    with av.open(str(path), 'w', options=options) as file:
        video = file.add_stream(codec, rate=10)
        video.height, video.width, video.pix_fmt = 32, 48, form
        video.codec_context.time_base = Fraction(1, 10)
        audio = sound and file.add_stream('aac', rate=8000, layout='mono')
        for number, seconds in enumerate(times):
            frame = av.VideoFrame.from_ndarray(random.integers(0, 50, (32, 48, 3), np.uint8) + 10 * number, 'rgb24')
            frame.pts, frame.time_base = round(10 * seconds), Fraction(1, 10)
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, int(8000 * sound)), np.float32), 'fltp', 'mono')
            frame.sample_rate, frame.pts = 8000, 0
            file.mux([*audio.encode(frame), *audio.encode()])
    return path


@pytest.mark.parametrize(
    ('name', 'times', 'options'),
    [
        ('a.MP4', UNEVEN, {}),
        ('a.mp4', EVEN, dict(sound=3)),
        ('a.mp4', EVEN, dict(movflags='frag_keyframe+empty_moov')),
        ('a.webm', UNEVEN, dict(codec='libvpx')),
        ('a.mkv', EVEN, dict(sound=3)),
        ('a.mkv', [7 + seconds for seconds in EVEN], {}),
        ('a.avi', EVEN, {}),
        ('a.avi', UNEVEN, dict(codec='mjpeg', form='yuvj420p')),
        ('a.ts', UNEVEN, {}),
        ('a.wmv', EVEN, dict(codec='wmv2')),
        ('a.flv', EVEN, {}),
        ('a.3gp', EVEN, {}),
        ('a.h264', EVEN, {}),
    ],
)
def test_a_whole_video_gives_every_frame_at_its_time(tmp_path, name, times, options):
    video = Video(clip(tmp_path / name, times, **options))
    seconds, pixels = zip(*video)
    assert is_video(tmp_path / name) and video.damage == ''
    assert seconds == pytest.approx(np.subtract(times, times[0]), abs=1e-3)
    assert np.mean(pixels, (1, 2, 3)) == pytest.approx(25 + 10 * np.arange(len(times)), abs=5)


def test_joined_recordings_keep_counting(tmp_path):
    (tmp_path / 'both.ts').write_bytes(clip(tmp_path / 'a.ts').read_bytes() * 2)
    assert [frame.seconds for frame in Video(tmp_path / 'both.ts')] == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('a.avi', dict(codec='mjpeg', form='yuvj420p')),
        ('a.mp4', dict(movflags='faststart')),
        ('a.mkv', {}),
        ('a.webm', dict(codec='libvpx')),
        ('a.flv', {}),
    ],
)
@pytest.mark.parametrize('into_the_packet', [0, 20])
def test_a_cut_video_gives_its_frames_and_says_so(tmp_path, name, options, into_the_packet):
    with av.open(str(path := clip(tmp_path / name, **options))) as file:
        end = [packet.pos for packet in file.demux()][14] + into_the_packet
    path.write_bytes(path.read_bytes()[:end])
    video = Video(path)
    assert 12 <= len(list(video)) <= 15 and 'cut short' in video.damage


def test_other_files_are_refused(tmp_path):
    (tmp_path / 'a.mp4').write_text('no video')
    for name, reason in ('a.mp4', 'Invalid data'), ('none.mp4', 'No such file'):
        with pytest.raises(InputError, match=reason):
            Video(tmp_path / name)


@pytest.mark.parametrize(('turns', 'matrix'), [(-1, (0, 1, -1, 0)), (1, (0, -1, 1, 0)), (2, (-1, 0, 0, -1))])
def test_a_phones_video_is_upright_as_in_opencv(tmp_path, turns, matrix):
    import cv2

    stored = next(iter(Video(path := clip(tmp_path / 'a.mp4', EVEN[:2])))).pixels
    content, (a, b, c, d) = bytearray(path.read_bytes()), matrix
    start = content.rindex(b'tkhd') + 44
    content[start : start + 20] = (np.array([a, b, 0, c, d]) << 16).astype('>i4').tobytes()
    path.write_bytes(content)
    shown, capture = next(iter(Video(path))).pixels, cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    assert (shown == np.rot90(stored, turns)).all()
    assert np.abs(capture.read()[1][..., ::-1].astype(int) - shown).mean() < 3


def test_16_bit_grey_keeps_its_values(tmp_path):
    pixels = np.arange(32 * 48, dtype=np.uint16).reshape(32, 48) * 40
    with av.open(str(tmp_path / 'a.mkv'), 'w') as file:
        video = file.add_stream('ffv1', rate=10)
        video.height, video.width, video.pix_fmt = 32, 48, 'gray16le'
        file.mux([*video.encode(av.VideoFrame.from_ndarray(pixels, 'gray16le')), *video.encode()])
    assert (next(iter(Video(tmp_path / 'a.mkv'))).pixels == pixels).all()


@pytest.mark.parametrize('shape', [(32, 48, 3), (33, 47, 3)])
def test_a_written_video_keeps_its_size_and_its_times(tmp_path, shape):
    with writing_video(tmp_path / 'a.mp4', 10) as add:
        for seconds in UNEVEN:
            add(Frame(seconds, np.full(shape, (200, 90, 30), np.uint8)))
    seconds, pixels = zip(*(video := Video(tmp_path / 'a.mp4')))
    assert seconds == pytest.approx(UNEVEN) and pixels[0].shape == shape and not video.damage
    assert pixels[-1][-1, -1].tolist() == pytest.approx((200, 90, 30), abs=4)


@pytest.mark.parametrize('frames', [2, 200], ids=['at the end', 'midway'])
def test_a_failed_write_raises(tmp_path, frames):
    limits, random = resource.getrlimit(resource.RLIMIT_FSIZE), np.random.default_rng(0)
    with pytest.raises(OSError, match='too large'):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with writing_video(tmp_path / 'a.mp4', 10) as add:
                for number in range(frames):
                    add(Frame(number / 10, random.integers(0, 255, (96, 96, 3), np.uint8)))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_title_in_latin_1_does_no_harm(tmp_path):
    path = clip(tmp_path / 'a.avi', EVEN[:2])
    path.write_bytes(path.read_bytes().replace(b'Lavf', b'caf\xe9'))
    assert len(list(Video(path))) == 2
