"""Keeping a model busy: threads decode the coming batches while it works on one and the one before travels back.

OpenCV decodes and resizes without the GIL, and each thread writes straight into its row of the batch, which on a GPU
is pinned memory. Only a few batches exist at once, so memory does not grow with the input.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fastdet.data import resize_image
from fastdet.data.images.decoding import Pixels
from fastdet.errors import FastdetError
from fastdet.hardware import usable_cores
from fastdet.ops import Detections
from fastdet.prediction.postprocess import to_pixels
from fastdet.prediction.sources import ErrorHandler, Frame

Item = TypeVar("Item")
Size = tuple[int, int]
Detect = Callable[[Tensor], tuple[Detections, Tensor]]  # also gives each image's best score, passed or not

_BATCHES_DECODED_AHEAD = 2
_MAX_THREADS = 16  # more only queue for the GIL
_MAX_HELD_BYTES = 128 << 20  # per batch, of video frames and arrays, which stay whole until their result is out


class _Batch(NamedTuple):
    frames: list[Frame]
    images: Tensor  # uint8 [B,size,size,3]
    sizes: list[Future[Size]]


class _Launched(NamedTuple):
    frames: list[Frame]
    sizes: list[Size | None]  # None for a frame that could not be read
    detections: Detections
    best_scores: Tensor
    arrived: torch.cuda.Event | None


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
    input_size: int,
    batch_size: int,
    device: torch.device,
    on_error: ErrorHandler,
) -> Generator[tuple[Frame, Size, dict[str, Tensor], float]]:
    """Each readable frame in order, with its width and height, its detections in pixels, and its best score."""
    on_gpu = device.type == "cuda"
    with thread_pool() as pool:
        batches = _start_decoding(_group(frames, batch_size), input_size, on_gpu, pool)
        launched = (_launch(batch, detect, device, on_error) for batch in ahead(batches, _BATCHES_DECODED_AHEAD))
        for batch in ahead(launched, 1 if on_gpu else 0):
            if batch.arrived is not None:
                batch.arrived.synchronize()
            found = to_pixels(batch.detections, [size or (0, 0) for size in batch.sizes])
            rows = zip(batch.frames, batch.sizes, found, batch.best_scores.tolist(), strict=True)
            yield from ((frame, size, own, best) for frame, size, own, best in rows if size)


def _group(frames: Iterable[Frame], batch_size: int) -> Iterator[list[Frame]]:
    group: list[Frame] = []
    held_bytes = 0
    for frame in frames:
        group.append(frame)
        held_bytes += 0 if frame.pixels is None else frame.pixels.nbytes
        if len(group) == batch_size or held_bytes >= _MAX_HELD_BYTES:
            yield group
            group, held_bytes = [], 0
    if group:
        yield group


def _start_decoding(
    groups: Iterable[list[Frame]], input_size: int, on_gpu: bool, pool: ThreadPoolExecutor
) -> Iterator[_Batch]:
    rows = 0
    for group in groups:
        # cuDNN plans anew for each shape, which takes longer than running a last batch's spare rows.
        rows = max(rows, len(group)) if on_gpu else len(group)
        images = torch.empty(rows, input_size, input_size, 3, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        pixels = images.numpy()
        pixels[len(group) :] = 0
        yield _Batch(group, images, [pool.submit(_decode, frame, pixels[row]) for row, frame in enumerate(group)])


def _decode(frame: Frame, row: Pixels) -> Size:
    image = frame.read()
    row[:] = resize_image(image, len(row))
    return image.shape[1], image.shape[0]


def _launch(batch: _Batch, detect: Detect, device: torch.device, on_error: ErrorHandler) -> _Launched:
    """Queues a batch's copy, model and copy back. On a GPU it waits for none of them."""
    sizes: list[Size | None] = []
    for row, size in enumerate(batch.sizes):
        try:
            sizes.append(size.result())
        except FastdetError as error:
            on_error(error)
            sizes.append(None)
            batch.images.numpy()[row] = 0

    on_gpu = device.type == "cuda"
    found, best_scores = detect(batch.images.to(device, non_blocking=on_gpu).permute(0, 3, 1, 2))
    # A non-blocking copy from a GPU lands in pinned memory, and is whole once the event has passed.
    best_scores, *columns = (part[: len(sizes)].to("cpu", non_blocking=on_gpu) for part in (best_scores, *found))
    arrived = torch.cuda.current_stream(device).record_event() if on_gpu else None
    return _Launched(batch.frames, sizes, Detections(*columns), best_scores, arrived)
