"""Whatever users hand to a predictor, as a stream of frames."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from fastdet.data import IMAGE_SUFFIXES, read_image
from fastdet.data.files import FileTree
from fastdet.data.images.decoding import Pixels
from fastdet.errors import FastdetError
from fastdet.prediction.video import VIDEO_SUFFIXES, is_video, read_video

Source: TypeAlias = str | os.PathLike[str] | NDArray[Any] | Tensor | Image.Image
ErrorHandler: TypeAlias = Callable[[FastdetError], object]


class Frame(NamedTuple):
    """One picture: an image file that is yet to be read, a frame of a video, or an array."""

    path: Path | None = None
    number: int | None = None
    pixels: Pixels | None = None

    def read(self) -> Pixels:
        return read_image(str(self.path)) if self.pixels is None else self.pixels


def raise_error(error: FastdetError) -> None:
    raise error


def is_one_image(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return not os.path.isdir(source) and not is_video(Path(source))
    return isinstance(source, Image.Image) or (isinstance(source, np.ndarray | Tensor) and source.ndim != 4)


def files_in(folder: Path) -> list[Path]:
    """The images and videos in a folder and its subfolders, sorted, and spelt as `folder` is."""
    tree = FileTree(os.path.abspath(folder))
    files = [folder / Path(file).relative_to(tree.root) for file in tree.files(*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)]
    if not files:
        raise FastdetError(f"{folder} holds no images or videos")
    return files


def frames_of(source: Source | Iterable[Source], on_error: ErrorHandler) -> Iterator[Frame]:
    if isinstance(source, str | os.PathLike):
        for path in files_in(Path(source)) if os.path.isdir(source) else [Path(source)]:
            yield from _video_frames(path, on_error) if is_video(path) else [Frame(path)]
    elif is_one_image(source):
        yield Frame(pixels=_as_rgb(source))
    elif isinstance(source, Iterable) and not isinstance(source, bytes | bytearray):
        for part in source:
            yield from frames_of(part, on_error)
    else:
        raise FastdetError(f"Cannot predict on {type(source).__name__}; give paths, arrays, tensors or PIL images")


def _video_frames(path: Path, on_error: ErrorHandler) -> Iterator[Frame]:
    try:
        yield from (Frame(path, number, pixels) for number, pixels in enumerate(read_video(path)))
    except FastdetError as error:
        on_error(error)


def _as_rgb(image: Any) -> Pixels:
    """Always a copy, because we read ahead and a camera may reuse its buffer."""
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        # Pillow's own conversion would clip 16-bit grey to white.
        image = np.asarray(image if image.mode.startswith("I;16") else image.convert(mode))
    shape, channel_counts = list(image.shape), (1, 3, 4)
    if isinstance(image, Tensor):
        if image.ndim == 3 and shape[0] in channel_counts:
            image = image.permute(1, 2, 0)
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if image.ndim == 2:
        image = image[..., None]
    if image.ndim != 3 or image.shape[2] not in channel_counts or image.size == 0:
        raise FastdetError(f"An image must be an array [H, W, 3] or a tensor [3, H, W] in RGB; got shape {shape}")

    if image.dtype.kind == "f":
        if not 0 <= image.min() <= image.max() <= 1:
            raise FastdetError(
                f"A float image must lie in 0..1, but this one spans {image.min():g}..{image.max():g}. "
                "Give it without normalisation, or as uint8 in 0..255"
            )
        image = np.rint(image * 255)
    elif image.dtype.kind == "u" and image.itemsize == 2:
        image = image >> 8
    elif image.dtype != np.uint8:
        raise FastdetError(f"An image must be uint8, uint16 or float; got {image.dtype}")
    if image.shape[2] == 4:  # on white, as files are read
        image = np.rint(255 - (255 - image[..., :3]) * (image[..., 3:] / np.float32(255)))
    return np.array(np.broadcast_to(image, (*image.shape[:2], 3)), dtype=np.uint8, order="C")
