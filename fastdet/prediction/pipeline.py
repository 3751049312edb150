"""Keeping a model busy: threads decode the coming batches while it works on one and the one before travels back.

OpenCV decodes and resizes without the GIL, and each thread writes straight into its row of the batch, which on a GPU
is pinned memory. Only a few batches exist at once, so memory does not grow with the input.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fastdet.data import View
from fastdet.data.images.decoding import Pixels
from fastdet.errors import FastdetError
from fastdet.framing import Framing, Size, Tile
from fastdet.hardware import usable_cores
from fastdet.ops import Detections
from fastdet.prediction.merging import Found, Merging, merge, place, unpadded
from fastdet.prediction.sources import ErrorHandler, Frame

Item = TypeVar("Item")
Detect = Callable[[Tensor], tuple[Detections, Tensor]]  # also gives each image's best score, passed or not

_BATCHES_DECODED_AHEAD = 2
_MAX_THREADS = 16  # more only queue for the GIL
_MAX_HELD_BYTES = 128 << 20  # per batch, of video frames and arrays, which stay whole until their result is out


class Result(NamedTuple):
    frame: Frame
    size: Size
    found: Found  # in the frame's pixels
    best_score: float  # passed or not; negative if the model's outputs were not finite
    most_in_a_tile: int  # to tell whether the cap on detections was reached


@dataclass
class _Image:
    """A frame on its way through the model. It has a size and tiles once it has been read, or else an error."""

    frame: Frame
    size: Size = (0, 0)
    tiles: list[Tile] = field(default_factory=list)
    error: FastdetError | None = None

    def read(self, framing: Framing) -> Pixels | None:
        try:
            pixels = self.frame.read()
            self.size = pixels.shape[1], pixels.shape[0]
            self.tiles = framing.tiles(*self.size)
        except FastdetError as error:
            self.error = error
            return None
        return pixels


class _Row(NamedTuple):
    """One input of the model."""

    image: _Image
    tile: int


class _Batch(NamedTuple):
    rows: list[_Row]
    images: Tensor  # uint8 [B,height,width,3]
    filled: list[Future[None]]


class _Launched(NamedTuple):
    rows: list[_Row]
    detections: Detections
    best_scores: Tensor
    arrived: torch.cuda.Event | None


_Job = tuple[_Row, Pixels | None]  # with the image's pixels, if they have been read


def thread_count() -> int:
    return min(usable_cores(), _MAX_THREADS)


@contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its queue when the block is left early."""
    pool = ThreadPoolExecutor(thread_count(), "fastdet")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """The items in order, each handed on once `count` later ones have been started."""
    started: deque[Item] = deque()
    for item in items:
        started.append(item)
        if len(started) > count:
            yield started.popleft()
    yield from started


def detect_frames(
    frames: Iterable[Frame],
    detect: Detect,
    *,
    framing: Framing,
    merging: Merging,
    batch_size: int,
    device: torch.device,
    on_error: ErrorHandler,
) -> Generator[Result]:
    """Each readable frame's result, in order. `detect` gets batches of whole frames or of their tiles."""
    on_gpu = device.type == "cuda"
    with thread_pool() as pool:
        images = map(_Image, frames)
        jobs = _tile_jobs(images, framing, pool) if framing.tile else ((_Row(image, 0), None) for image in images)
        batches = _start_filling(jobs, framing, batch_size, on_gpu, pool)
        launched = (_launch(batch, detect, device, on_error) for batch in ahead(batches, _BATCHES_DECODED_AHEAD))
        rows = (row for batch in ahead(launched, 1 if on_gpu else 0) for row in _readable_rows(batch))
        parts: list[tuple[Found, float, int]] = []
        for (image, _), part in rows:
            parts.append(part)
            if len(parts) == len(image.tiles):
                found, best_scores, counts = zip(*parts, strict=True)
                best_score = min(best_scores) if min(best_scores) < 0 else max(best_scores)
                yield Result(image.frame, image.size, merge(found, merging), best_score, max(counts))
                parts = []


def _tile_jobs(images: Iterator[_Image], framing: Framing, pool: ThreadPoolExecutor) -> Iterator[_Job]:
    """Each image is decoded once for all its tiles, and meanwhile the next, unless that would hold two large ones."""

    def start_next() -> tuple[_Image, Future[Pixels | None]] | None:
        image = next(images, None)
        return None if image is None else (image, pool.submit(image.read, framing))

    following = start_next()
    while following is not None:
        image, pixels = following[0], following[1].result()
        is_large = pixels is not None and pixels.nbytes > _MAX_HELD_BYTES
        following = None if is_large else start_next()
        for tile in range(max(len(image.tiles), 1)):  # a row also carries an error to its place in the order
            yield _Row(image, tile), pixels
        if is_large:
            del pixels
            following = start_next()


def _start_filling(
    jobs: Iterator[_Job], framing: Framing, batch_size: int, on_gpu: bool, pool: ThreadPoolExecutor
) -> Iterator[_Batch]:
    length = 0
    while group := _next_group(jobs, batch_size):
        is_alone = length == 0 and len(group) == 1  # and waited for at once, so a thread would only delay it
        # cuDNN plans anew for each shape, which takes longer than running a last batch's spare rows.
        length = max(length, len(group)) if on_gpu else len(group)
        images = torch.empty(length, *reversed(framing.size), 3, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        pictures = images.numpy()
        pictures[len(group) :] = 0
        if is_alone:
            _fill(pictures[0], *group[0], framing)
        filled = [pool.submit(_fill, pictures[i], *job, framing) for i, job in enumerate(group) if not is_alone]
        rows = [row for row, _ in group]
        del group  # which may hold a large image
        yield _Batch(rows, images, filled)


def _next_group(jobs: Iterator[_Job], batch_size: int) -> list[_Job]:
    group, held_bytes = [], 0
    for row, pixels in jobs:
        group.append((row, pixels))
        held = row.image.frame.pixels if pixels is None else pixels
        if held is not None and row.tile >= len(row.image.tiles) - 1:
            held_bytes += held.nbytes
        if len(group) == batch_size or held_bytes >= _MAX_HELD_BYTES:
            break
    return group


def _fill(picture: Pixels, row: _Row, pixels: Pixels | None, framing: Framing) -> None:
    if framing.tile is None:
        pixels = row.image.read(framing)
    picture[:] = 0 if pixels is None else View(row.image.tiles[row.tile].window).picture(pixels, framing.size)


def _launch(batch: _Batch, detect: Detect, device: torch.device, on_error: ErrorHandler) -> _Launched:
    """Queues a batch's copy, model and copy back. On a GPU it waits for none of them."""
    for filled in batch.filled:
        filled.result()
    for row in batch.rows:
        if row.image.error is not None:
            on_error(row.image.error)

    on_gpu = device.type == "cuda"
    found, best_scores = detect(batch.images.to(device, non_blocking=on_gpu).permute(0, 3, 1, 2))
    # A non-blocking copy from a GPU lands in pinned memory, and is whole once the event has passed.
    best_scores, *columns = (part[: len(batch.rows)].to("cpu", non_blocking=on_gpu) for part in (best_scores, *found))
    arrived = torch.cuda.current_stream(device).record_event() if on_gpu else None
    return _Launched(batch.rows, Detections(*columns), best_scores, arrived)


def _readable_rows(batch: _Launched) -> Iterator[tuple[_Row, tuple[Found, float, int]]]:
    """Each with its detections in the image's pixels, its best score, and how many the model gave."""
    if batch.arrived is not None:
        batch.arrived.synchronize()
    columns = zip(batch.rows, unpadded(batch.detections), batch.best_scores.tolist(), strict=True)
    for row, found, best_score in columns:
        if row.image.error is None:
            yield row, (place(found, row.image.tiles[row.tile], row.image.size), best_score, len(found["scores"]))
