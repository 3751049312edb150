"""Video files, a frame at a time. OpenCV reads them, but PyAV writes: OpenCV's Linux wheels have no H.264 encoder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import cv2

from fastdet.data.images.decoding import Pixels
from fastdet.data.own_files import mark_as_own
from fastdet.errors import FastdetError
from fastdet.files import atomic_write
from fastdet.prediction.containers import is_incomplete

# These containers state their number of frames; for the others OpenCV estimates it.
_COUNTED_SUFFIXES = frozenset({".3gp", ".avi", ".m4v", ".mov", ".mp4"})
VIDEO_SUFFIXES = _COUNTED_SUFFIXES | {".m2ts", ".mkv", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
OTHER_VIDEO_SUFFIXES = frozenset(
    {".3g2", ".asf", ".dav", ".flv", ".h264", ".h265", ".hevc", ".m2v", ".mjpeg", ".mjpg", ".mxf", ".ogv", ".vob"}
)
# A clip that was trimmed without re-encoding counts a few frames that it never shows.
_WHOLE_SHARE = 0.9
_FRAMES_TRIED_AFTER_THE_END = 100
_FALLBACK_RATE = 25.0
_HIGHEST_RATE = 1000  # above it, a file gave the rate of its clock and not of its frames
# The first that this build of FFmpeg has, with options for speed. Browsers play all but the last.
_ENCODERS = {
    "libx264": {"preset": "superfast"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "row-mt": "1", "crf": "32", "b": "0"},
    "mpeg4": {"qmax": "4"},
}
_BT_601 = 6


class VideoFacts(NamedTuple):
    frames: int  # 0 where unknown
    rate: float


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _name_for_opencv(path: Path) -> str:
    """Absolute, so that it is never taken for one of FFmpeg's protocols, and valid Unicode, or OpenCV crashes."""
    try:
        return str(path.absolute()).encode().decode()
    except UnicodeEncodeError as error:
        raise FastdetError(f"{path}: a video's path must be valid UTF-8; rename it") from error


@contextmanager
def _opened(path: Path) -> Iterator[cv2.VideoCapture]:
    capture = cv2.VideoCapture()
    try:
        if path.is_file():
            capture.open(_name_for_opencv(path), cv2.CAP_FFMPEG)
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 leaves a phone's video on its side.
        yield capture
    finally:
        capture.release()


def video_facts(path: Path) -> VideoFacts:
    """Never raises: reading the frames is what reports a bad file."""
    frames = rate = 0.0
    with suppress(FastdetError), _opened(path) as capture:
        frames, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
    is_counted = path.suffix.lower() in _COUNTED_SUFFIXES
    return VideoFacts(max(int(frames), 0) if is_counted else 0, rate if 0 < rate <= _HIGHEST_RATE else _FALLBACK_RATE)


def read_video(path: Path) -> Iterator[Pixels]:
    """The frames in RGB. A video that breaks off raises after its last good frame."""
    if not path.is_file():
        raise FastdetError(f"{path}: no such file")
    count = 0
    with _opened(path) as capture:
        while (frame := capture.read()[1]) is not None:
            count += 1
            yield cast(Pixels, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        # OpenCV answers a damaged frame as it does the end.
        is_damaged = any(capture.grab() for _ in range(_FRAMES_TRIED_AFTER_THE_END))
    if count == 0:
        raise FastdetError(f"{path}: is not a readable video")
    if is_damaged:
        raise FastdetError(f"{path}: is damaged after its first {count:,} frames; the later ones were not read")
    if count < _WHOLE_SHARE * (declared := video_facts(path).frames):
        raise FastdetError(f"{path}: only {count} of its {declared} frames can be read")
    if is_incomplete(path):
        raise FastdetError(f"{path}: is cut short or has a hole; only {count:,} frames can be read")


def write_video(pictures: Iterator[Pixels], path: Path, rate: float) -> None:
    """Writes RGB pictures of one size as an MP4 file that browsers play. Without pictures, no file is made."""
    import av

    first = next(pictures, None)
    if first is None:
        return
    height, width = (max(side - side % 2, 2) for side in first.shape[:2])  # colours are stored per 2 x 2 pixels
    encoder = next(name for name in _ENCODERS if name in av.codecs_available)
    with atomic_write(path) as temporary:
        try:
            with temporary.open("wb") as file, av.open(file, "w", "mp4") as container:
                stream: Any = container.add_stream(encoder, Fraction(rate).limit_denominator(1001), _ENCODERS[encoder])
                codec = stream.codec_context
                codec.width, codec.height, codec.pix_fmt, codec.thread_type = width, height, "yuv420p", "AUTO"
                codec.colorspace = _BT_601  # which the conversion uses, while players assume BT.709
                for picture in chain([first], pictures):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(picture[:height, :width], "rgb24")))
                container.mux(stream.encode())
        except av.FFmpegError as error:
            raise FastdetError(f"Cannot write {path} as {width}x{height} with {encoder}: {error.strerror}") from error
        mark_as_own(temporary)
