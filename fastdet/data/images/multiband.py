"""TIFF files of several bands, as satellites and microscopes give. Pillow opens them only if they pass for colours."""

import zlib
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
FLOATING_POINT = "has floating-point pixels; save it with 8 or 16 bits"

_MAX_PAGE_BYTES = 2 << 30
_BRIGHTNESS = (1, 2)  # the photometric interpretations BlackIsZero and RGB


def read_bands(file: BinaryIO, page: int) -> NDArray[Any]:
    """`[H, W, C]` of a page, however its bands are stored."""
    return _bands(_pages(file)[page])


class MultibandTiff(Image.Image):
    """Answers for its size and pages as Pillow's images do. `bands` gives the pixels."""

    format = "TIFF"

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        first, *others = pages = _pages(file)
        self._pages = [first, *(page for page in others if not (page.is_reduced or page.is_mask))]
        file.seek(pages.next_page_offset)
        self._is_cut = file.read(4) != bytes(4)  # tifffile ends without an error where the next page is missing
        self.is_animated, self._mode = len(self._pages) > 1 or self._is_cut, "RGB"
        self.seek(0)

    @property
    def n_frames(self) -> int:
        if self._is_cut:
            raise ValueError("it is cut short or damaged")
        return len(self._pages)

    def seek(self, frame: int) -> None:
        self._page = self._pages[frame]
        self._size = self._page.imagewidth, self._page.imagelength
        if self._page.dtype is None or self._page.dtype.kind not in "iu":
            raise ValueError(f"it {FLOATING_POINT}")
        if self._page.photometric not in _BRIGHTNESS:
            raise ValueError("its bands are neither grey nor RGB")

    def bands(self) -> NDArray[Any]:
        """`[H, W, C]` with the first three bands, or with the first of two."""
        bands = _bands(self._page)
        return bands[..., : 3 if bands.shape[2] > 2 else 1]


def _pages(file: BinaryIO) -> Any:
    import tifffile

    file.seek(0)
    if not (pages := tifffile.TiffFile(file).pages):
        raise ValueError("it is cut short or damaged")
    return pages


def _bands(page: Any) -> NDArray[Any]:
    if not 0 < page.nbytes <= _MAX_PAGE_BYTES:
        raise ValueError(f"its bands are empty, or larger than the limit of {_MAX_PAGE_BYTES >> 30} GiB")
    try:
        planes = page.asarray(squeeze=False)[:, 0]  # by plane, row, column and sample
    except (ImportError, ZeroDivisionError, zlib.error) as error:  # for LZW it names the package that it needs
        raise ValueError(error) from error
    return np.asarray(planes.transpose(1, 2, 0, 3).reshape(page.imagelength, page.imagewidth, -1))
