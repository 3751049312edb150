"""Reading and writing video files, a frame at a time, with OpenCV's FFmpeg."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple, cast

import cv2

from fastdet.data.images.decoding import Pixels
from fastdet.data.own_files import mark_as_own
from fastdet.errors import FastdetError, option_name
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

Codec = Literal["auto", "h264", "vp9", "mpeg4"]
# In the order of choice. Browsers play the first two, and OpenCV's Linux wheels lack the first.
_FOURCCS = {"h264": "avc1", "vp9": "vp09", "mpeg4": "mp4v"}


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


def choose_codec(codec: str) -> str:
    """The named codec if OpenCV can write it here, and for "auto" the best that it can."""
    if codec not in ("auto", *_FOURCCS):
        raise FastdetError(f"{option_name('codec')} must be one of auto, {', '.join(_FOURCCS)}; got {codec!r}")
    if chosen := next(filter(_can_encode, _FOURCCS if codec == "auto" else [codec]), None):
        return chosen
    others = ", ".join(filter(_can_encode, _FOURCCS)) or "none"
    raise FastdetError(f"This build of OpenCV cannot write {option_name('codec')} {codec}; its codecs are: {others}")


@cache
def _can_encode(codec: str) -> bool:
    with TemporaryDirectory() as folder, _silence():
        writer = _writer(Path(folder, "trial.mp4"), codec, _FALLBACK_RATE, (320, 240))
        is_open = writer.isOpened()
        writer.release()
    return is_open


@contextmanager
def _silence() -> Iterator[None]:
    """FFmpeg tells of a missing encoder straight on the process's standard error."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def write_video(pictures: Iterator[Pixels], path: Path, rate: float, codec: str) -> None:
    """Writes RGB pictures of one size as an MP4 file. Without pictures, no file is made."""
    first = next(pictures, None)
    if first is None:
        return
    with atomic_write(path) as temporary:
        count = _encode(chain([first], pictures), temporary, codec, rate, (first.shape[1], first.shape[0]))
        # OpenCV's writer reports no errors, so read its work back.
        if video_facts(temporary).frames != count:
            raise FastdetError(f"Cannot write {path}: the disk is full, or {codec} cannot hold frames of this size")
        mark_as_own(temporary)


def _writer(path: Path, codec: str, rate: float, size: tuple[int, int]) -> cv2.VideoWriter:
    fourcc = cv2.VideoWriter.fourcc(*_FOURCCS[codec])
    return cv2.VideoWriter(_name_for_opencv(path), cv2.CAP_FFMPEG, fourcc, rate, size)


def _encode(pictures: Iterable[Pixels], path: Path, codec: str, rate: float, size: tuple[int, int]) -> int:
    writer = _writer(path, codec, rate, size)
    count = 0
    try:
        for picture in pictures:
            writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
            count += 1
    finally:
        writer.release()
    return count
