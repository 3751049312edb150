"""Whatever users hand to a predictor, as a stream of frames."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from fastdet.data import IMAGE_SUFFIXES, read_image
from fastdet.data.files import OTHER_PICTURE_SUFFIXES, FileTree
from fastdet.data.images.decoding import Pixels, convert_image, count_pages, read_pages, to_rgb
from fastdet.errors import FastdetError
from fastdet.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from fastdet.prediction.video import OTHER_VIDEO_SUFFIXES, VIDEO_SUFFIXES, is_video, read_video

_SINGLE_PAGE_SUFFIXES = (".jpg", ".jpeg", ".bmp")
# A search takes these along, so that they are reported and not passed over.
_UNSUPPORTED_SUFFIXES = OTHER_PICTURE_SUFFIXES | OTHER_VIDEO_SUFFIXES


class Frame(NamedTuple):
    """One picture: an image file that is yet to be read, a frame of a video, or an array."""

    path: Path | None = None
    number: int | None = None
    pixels: Pixels | None = None
    pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT

    def read(self) -> Pixels:
        return read_image(str(self.path), self.pixel_format) if self.pixels is None else self.pixels


Source: TypeAlias = str | os.PathLike[str] | NDArray[Any] | Tensor | Image.Image | Frame
ErrorHandler: TypeAlias = Callable[[FastdetError], object]


def raise_error(error: FastdetError) -> None:
    raise error


def page_count(path: Path) -> int:
    """How many pages or frames an image file holds. Never raises: reading them is what reports a bad file."""
    try:
        return _count_pages(path)
    except FastdetError:
        return 1


def _count_pages(path: Path) -> int:
    return 1 if path.suffix.lower() in _SINGLE_PAGE_SUFFIXES else count_pages(str(path))


def is_one_image(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return not os.path.isdir(source) and not is_video(Path(source)) and page_count(Path(source)) == 1
    return isinstance(source, Image.Image) or (isinstance(source, np.ndarray | Tensor) and source.ndim != 4)


def files_in(folder: Path) -> list[Path]:
    """The images and videos in a folder and its subfolders, sorted, and spelt as `folder` is."""
    tree = FileTree(os.path.abspath(folder))
    found = tree.files(*{*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *_UNSUPPORTED_SUFFIXES})
    if not (found := found or sorted(tree.own)):  # whoever gives a folder of only our drawings means them
        raise FastdetError(f"{folder} holds no images or videos")
    return [folder / Path(file).relative_to(tree.root) for file in found]


def frames_of(source: Source | Iterable[Source], pixel_format: PixelFormat, on_error: ErrorHandler) -> Iterator[Frame]:
    if isinstance(source, str | os.PathLike):
        for path in files_in(Path(source)) if os.path.isdir(source) else [Path(source)]:
            try:
                yield from _file_frames(path, pixel_format)
            except FastdetError as error:
                on_error(error)
    elif isinstance(source, Frame):
        yield source._replace(pixel_format=pixel_format)
    elif is_one_image(source):
        yield Frame(pixels=_as_rgb(source, pixel_format))
    elif isinstance(source, Iterable) and not isinstance(source, bytes | bytearray):
        for part in cast("Iterable[Source]", source):
            yield from frames_of(part, pixel_format, on_error)
    else:
        raise FastdetError(f"Cannot predict on {type(source).__name__}; give paths, arrays, tensors or PIL images")


def _file_frames(path: Path, pixel_format: PixelFormat) -> Iterator[Frame]:
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:  # by name, as a camera's raw file would give its TIFF thumbnail
        raise FastdetError(f"{path}: {path.suffix} files cannot be read; convert it to JPEG, PNG or MP4")
    if is_video(path):
        frames = read_video(path)
    else:
        try:
            pages = _count_pages(path)
        except FastdetError as error:
            yield Frame(path, pixels=read_image(path, pixel_format))
            raise FastdetError(f"{path}: is cut short or damaged; only its first page was read") from error
        if pages == 1:
            yield Frame(path, pixel_format=pixel_format)
            return
        frames = read_pages(str(path), pixel_format)
    yield from (Frame(path, number, pixels) for number, pixels in enumerate(frames))


def _as_rgb(image: Any, pixel_format: PixelFormat) -> Pixels:
    """Always a copy, because we read ahead and a camera may reuse its buffer."""
    if isinstance(image, Image.Image):
        image.load()  # which turns a TIFF upright; a copy would lose the tags that describe its bands
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        image = convert_image(ImageOps.exif_transpose(image) if is_turned else image, pixel_format)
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
        image = np.rint(image * 255).astype(np.uint8)
    elif image.dtype.kind != "u" or image.itemsize > 2:
        raise FastdetError(f"An image must be uint8, uint16 or float; got {image.dtype}")
    return to_rgb(image, pixel_format.range)
