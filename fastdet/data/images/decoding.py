"""Decoding and resizing images: one policy for training, evaluation and prediction.

An image is what a viewer shows: upright by its EXIF tag, 8-bit RGB, transparent parts on white. Pillow reads headers
and every format but JPEG, 16-bit colour, which it would cut to 8 bits, and multiband TIFF.
"""

import os
import re
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from fastdet.data.files import open_within
from fastdet.data.images.contrast import Range, own_range, shared_range, to_8_bits
from fastdet.data.images.jpeg import END_MARKER, DamagedJpegError, decode_jpeg
from fastdet.data.images.multiband import FLOATING_POINT, TIFF_MAGICS, MultibandTiff, read_bands
from fastdet.data.problems import DatasetError
from fastdet.pixel_format import DEFAULT_PIXEL_FORMAT, FULL_16_BITS, PixelFormat

Pixels = NDArray[np.uint8]

MAX_IMAGE_PIXELS = 1 << 27
MAX_IMAGE_BYTES = 1 << 30
_STRIP_PIXELS = 1 << 22
_LARGE_COPY_BYTES = 64 << 20
_TOO_LARGE = f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels"

# Pillow warns of a TIFF or GIF that is within our own limit on pixels. Decoding threads cannot silence that for one
# call, so this filter is for the process, and comes after any of the user's. Pillow's error at twice the size stays.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)

# Formats are recognised by content, so they are listed: some of Pillow's others start external programs.
_PLUGINS = {name.upper(): name for name in ("Jpeg", "Png", "Bmp", "Gif", "Ppm", "Tiff", "WebP", "Avif")}
_JPEG = ("JPEG", "MPO")  # the further pictures of an MPO are previews and depth maps
_END_MARKS = {"JPEG": END_MARKER, "MPO": END_MARKER, "PNG": b"IEND\xaeB`\x82"}
_TIFF_SUBFILE_TYPE, _TIFF_PREVIEW_OR_MASK = 254, 0b101
_SIGNED = 2  # a TIFF's sample format
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, TypeError, LookupError, RuntimeError, struct.error)


class Orientation(NamedTuple):
    """The steps from stored pixels to the upright image, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False


_EXIF_ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_x=True, flip_y=True),
    8: Orientation(transpose=True, flip_y=True),
}


class ImageHeader(NamedTuple):
    width: int  # of the upright image
    height: int
    orientation: Orientation
    defect: str | None = None  # what to tell the user of an image that is no reason to refuse its data set


def read_image(path: str | os.PathLike[str], pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT) -> Pixels:
    """The upright image as uint8 RGB `[H, W, 3]`. Raises `DatasetError` if it is damaged or too large."""
    with _open_image(os.fspath(path)) as (file, image):
        return _upright(_orientation(image), _decode(file, image, pixel_format))


def read_pages(path: str, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT) -> Iterator[Pixels]:
    """Each page of a TIFF stack or frame of an animation, as `read_image` gives the first."""
    with _open_image(path) as (file, image):
        for page in _pages(image):
            image.seek(page)
            _check_size_and_mode(path, image)
            yield _upright(_orientation(image), _decode(file, image, pixel_format))


def count_pages(path: str) -> int:
    with _open_image(path) as (_, image):
        return len(_pages(image))


def inspect_image(path: str, *, decode: bool) -> ImageHeader:
    """An image's header. Its pixels are tried too if asked, or if the file does not end as its format should."""
    with _open_image(path) as (file, image):
        orientation, defect = _orientation(image), None
        width, height = image.size[::-1] if orientation.transpose else image.size
        if _has_more_pages(image):
            defect = "holds several pages or frames; only the first is used"
        end_mark = _END_MARKS.get(image.format or "", b"")
        file.seek(-len(end_mark), os.SEEK_END)
        if decode or file.read() != end_mark:
            defect = _try_pixels(file, image) or defect
    return ImageHeader(width, height, orientation, defect)


def measure_pixel_range(paths: Iterable[str]) -> Range | None:
    """A range for all the 16-bit images among these, or None if each is better off with its own."""
    ranges = []
    for path in paths:
        with suppress(DatasetError), _open_image(path) as (file, image):  # loading will name a bad image
            if (values := _deep_values(file, image)) is not None:
                ranges.append(own_range(values[..., :3]))
    return shared_range([own for own in ranges if own is not None])


def to_rgb(values: NDArray[Any], pixel_range: Range | None, *, has_alpha: bool = True) -> Pixels:
    """A new 8-bit RGB array from integers `[H, W, C]`: grey, RGB, or RGB and a fourth band."""
    colours = values[..., :3] if values.dtype == np.uint8 else to_8_bits(values[..., :3], pixel_range)
    if values.shape[2] == 4 and has_alpha:
        opacity = values[..., 3:] / np.float32(np.iinfo(values.dtype).max)
        colours = np.rint(255 - (255 - colours) * opacity)
    return np.array(np.broadcast_to(colours, (*values.shape[:2], 3)), dtype=np.uint8, order="C")


def convert_image(image: Image.Image, pixel_format: PixelFormat, out: Pixels | None = None) -> Pixels:
    """The pixels of one of Pillow's images, without turning them. `out` is filled from the top."""
    if image.mode.startswith("I"):  # Pillow's own conversion would clip these to white
        return to_rgb(np.asarray(image)[..., None], pixel_format.range)
    has_alpha = image.has_transparency_data and (image.mode != "RGBA" or _is_alpha(image, None, pixel_format))
    pixels = np.empty((image.height, image.width, 3), np.uint8) if out is None else out
    rows = _STRIP_PIXELS // max(image.width, 1) + 1
    for top in range(0, image.height, rows):  # in strips, since each step copies
        strip = image if rows >= image.height else image.crop((0, top, image.width, min(top + rows, image.height)))
        if has_alpha:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        pixels[top : top + rows] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    return pixels


def resize_image(image: Pixels, size: int | tuple[int, int]) -> Pixels:
    """Stretch uint8 `[H, W, 3]` to a square of side `size`, or to `(width, height)`.

    The filter is bilinear and widens as the image shrinks, like Pillow's, so a large photo does not alias.
    """
    width, height = size if isinstance(size, tuple) else (size, size)
    if width >= image.shape[1] and height >= image.shape[0]:
        return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))
    # OpenCV's only filter that does not alias takes several times as long as torch's, but needs no copy of a window.
    if image.nbytes > _LARGE_COPY_BYTES and not image.flags.c_contiguous:
        return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA))
    batch = torch.from_numpy(np.require(image, requirements=("C", "W")).reshape(1, *image.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


@contextmanager
def _open_image(path: str) -> Iterator[tuple[BinaryIO, Image.Image]]:
    with open_within(path, MAX_IMAGE_BYTES) as file:
        try:
            image = _identify(file)
            _check_size_and_mode(path, image)
            yield file, image
        except Image.DecompressionBombError as error:
            raise DatasetError.in_file(path, _TOO_LARGE) from error
        except UnidentifiedImageError as error:
            cause = f"is not a readable image; the formats are {', '.join(_PLUGINS)}"
            raise DatasetError.in_file(path, cause) from error
        except DamagedJpegError as error:
            raise DatasetError.in_file(path, f"is damaged ({error})") from error
        except _PILLOW_ERRORS as error:
            raise DatasetError.in_file(path, f"is not a readable image: {error}") from error


def _identify(file: BinaryIO) -> Image.Image:
    """Not `Image.open`, which Ultralytics replaces with one that installs packages when it meets an unknown file."""
    prefix = file.read(16)
    for name, plugin in _PLUGINS.items():
        if name not in Image.OPEN:
            import_module(f"PIL.{plugin}ImagePlugin")
        opener, accepts = Image.OPEN[name]
        if accepts is None or accepts(prefix) is not True:
            continue
        file.seek(0)
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # a plugin's ways to decline
            image = opener(file, "")
            # Pillow takes grey bands that are stored one after another for a single one, and then fails on the second.
            if not (name == "TIFF" and len(image.getbands()) == 1 and _is_planar(image)):
                return image
    if prefix[:4] not in TIFF_MAGICS:
        raise UnidentifiedImageError
    return MultibandTiff(file)


def _is_planar(image: Image.Image) -> bool:
    tags = getattr(image, "tag_v2", {})
    return bool(
        tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > 1
    )


def _check_size_and_mode(path: str, image: Image.Image) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise DatasetError.in_file(path, _TOO_LARGE)
    if image.mode == "F":
        raise DatasetError.in_file(path, FLOATING_POINT)


def _pages(image: Image.Image) -> list[int]:
    if image.format in _JPEG or not getattr(image, "is_animated", False):
        if isinstance(image, TiffImagePlugin.TiffImageFile) and _is_stack_in_one_page(image):
            raise ValueError("it is an ImageJ stack whose later images have no TIFF pages; save it as OME-TIFF")
        return [0]
    pages = list(range(getattr(image, "n_frames", 1)))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        pages[1:] = [page for page in pages[1:] if _is_tiff_page(image, page)]
        image.seek(0)
    return pages


def _is_stack_in_one_page(image: TiffImagePlugin.TiffImageFile) -> bool:
    """As ImageJ saves stacks of over 4 GB. A slice that was cut from a stack may keep its description, but is small."""
    found = re.match(r"ImageJ=.*\nimages=(\d+)", str(image.tag_v2.get(TiffImagePlugin.IMAGEDESCRIPTION)))
    if not found or (count := int(found[1])) < 2 or image.fp is None:
        return False
    page_bytes: int = sum(image.tag_v2.get(TiffImagePlugin.STRIPBYTECOUNTS, ()))
    return 0 < count * page_bytes <= os.fstat(image.fp.fileno()).st_size


def _has_more_pages(image: Image.Image) -> bool:
    try:
        return len(_pages(image)) > 1
    except _PILLOW_ERRORS:  # the first may still be whole
        image.seek(0)
        return True


def _is_tiff_page(image: TiffImagePlugin.TiffImageFile, page: int) -> bool:
    image.seek(page)
    return not image.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & _TIFF_PREVIEW_OR_MASK


def _orientation(image: Image.Image) -> Orientation:
    # Not `getexif`, which decodes a whole PNG. A TIFF has no such block, and Pillow turns it by itself.
    if block := image.info.get("exif"):
        with suppress(*_PILLOW_ERRORS):  # Viewers pass over a damaged block too.
            exif = Image.Exif()
            exif.load(block)
            return _EXIF_ORIENTATIONS[exif[ExifTags.Base.Orientation]]
    return Orientation()


def _upright(orientation: Orientation, pixels: Pixels) -> Pixels:
    if orientation.transpose:
        pixels = np.asarray(cv2.transpose(pixels))
    if orientation.flip_x:
        pixels = np.asarray(cv2.flip(pixels, 1))
    if orientation.flip_y:
        pixels = np.asarray(cv2.flip(pixels, 0))
    return pixels


def _try_pixels(file: BinaryIO, image: Image.Image) -> str | None:
    """Raises if they cannot be decoded, and else returns any defect."""
    if image.format not in _JPEG:
        image.bands() if isinstance(image, MultibandTiff) else image.load()
        return None
    file.seek(0)
    return decode_jpeg(file.read(), is_cmyk=image.mode == "CMYK", check_only=True).defect


def _decode(file: BinaryIO, image: Image.Image, pixel_format: PixelFormat) -> Pixels:
    if image.format in _JPEG:
        file.seek(0)
        return decode_jpeg(file.read(), is_cmyk=image.mode == "CMYK").pixels
    if isinstance(image, MultibandTiff):
        return to_rgb(image.bands(), pixel_format.range)
    # Pillow keeps a colour's high byte, which is all that the full range asks for.
    if pixel_format.range == FULL_16_BITS or (values := _deep_values(file, image)) is None:
        return convert_image(image, pixel_format, _load_into_array(image))
    has_alpha = values.shape[2] == 4 and _is_alpha(image, values[..., 3], pixel_format)
    return to_rgb(values, pixel_format.range, has_alpha=has_alpha)


def _load_into_array(image: Image.Image) -> Pixels | None:
    """Has Pillow decode a large colour image, at 4 bytes a pixel, into memory whose start can then take the result."""
    mode = "RGBA" if image.mode == "RGBA" else "RGBX" if image.mode == "RGB" and not image.has_transparency_data else ""
    count = image.width * image.height
    is_turned = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation, 1) != 1
    is_plain = image.format in ("PNG", "TIFF", "BMP") and not is_turned and not getattr(image, "is_animated", False)
    if not (mode and is_plain and 3 * count > _LARGE_COPY_BYTES and getattr(image, "tile", None)):
        return None
    memory = np.zeros(4 * count, np.uint8)
    image.im = Image.frombuffer(mode, image.size, memory, "raw", mode, 0, 1).im
    image.load()
    return memory[: 3 * count].reshape(image.height, image.width, 3)


def _deep_values(file: BinaryIO, image: Image.Image) -> NDArray[Any] | None:
    """`[H, W, C]` of an image with more than 8 bits to a channel, else None."""
    if isinstance(image, MultibandTiff):
        return None if (bands := image.bands()).dtype == np.uint8 else bands
    if image.mode.startswith("I"):
        values = np.asarray(image)[..., None]
        is_unsigned = isinstance(image, TiffImagePlugin.TiffImageFile) and _SIGNED not in image.tag_v2.get(
            TiffImagePlugin.SAMPLEFORMAT, ()
        )
        return values.view(np.uint32) if is_unsigned and values.dtype == np.int32 else values  # Pillow has only signed
    if image.mode not in ("RGB", "RGBA") or not _has_16_bit_colours(image):
        return None
    page = image.tell()
    if _is_planar(image):  # which OpenCV would scramble
        orientation = _EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())
        return _upright(orientation, np.ascontiguousarray(read_bands(file, page)[..., :4]))
    _, pages = cv2.imdecodemulti(np.memmap(file, mode="r"), cv2.IMREAD_UNCHANGED, range=(page, page + 1))
    if not pages:
        raise ValueError("its 16-bit pixels cannot be decoded")
    return np.asarray(cv2.cvtColor(pages[0], cv2.COLOR_BGRA2RGBA if pages[0].shape[2] == 4 else cv2.COLOR_BGR2RGB))


def _has_16_bit_colours(image: Image.Image) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return bool(np.max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, 1)) == 16)
    arguments: Any = tiles[0].args if (tiles := getattr(image, "tile", None)) else None
    if image.format == "PPM":  # the raw mode, and the highest value unless that is 255
        return isinstance(arguments, tuple) and arguments[-1] > 255
    return image.format == "PNG" and ";16" in str(arguments)


def _is_alpha(image: Image.Image, band: NDArray[Any] | None, pixel_format: PixelFormat) -> bool:
    """Whether the fourth band is transparency.

    In a TIFF it is as often infrared, and GDAL and tifffile label any fourth band alpha by default. So there it must
    also look like alpha: mostly opaque or clear.
    """
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or pixel_format.fourth_band_is_alpha:
        return True
    if not any(image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, ())[:1]):
        return False
    band = np.asarray(image.getchannel("A")) if band is None else band
    opaque = band == np.iinfo(band.dtype).max
    return bool(opaque.any() and (opaque | (band == 0)).mean() > 0.5)
