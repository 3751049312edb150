"""Decoding JPEG, and telling a harmless defect from a damaged picture.

libjpeg fills whatever is missing with grey and only warns. OpenCV and Pillow drop that warning; simplejpeg raises it.
"""

import io
import re
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin

END_MARKER = b"\xff\xd9"

_START_OF_SCAN, _FIRST_RESTART = b"\xff\xda", b"\xff\xd0"
_MOST_MISSING_ROWS = 0.1  # of a cut file; the last row of blocks may always be missing
_BLOCK_ROWS = 16
_SLIGHT_SHARE = 0.01  # lost at an unknown place, which shifts all that follows
_USUAL_SURPLUS_BYTES = 64  # webcams leave a few
_ZEROED_SECTOR = bytes(256)
_SURPLUS = re.compile(r"(\d+) extraneous bytes before marker")
# A progressive scan of one component, which is the first (luma), up to the last coefficient.
_LAST_LUMA_BAND = re.compile(rb"\xff\xda\x00\x08\x01\x01..\x3f(.)", re.DOTALL)


class DamagedJpegError(ValueError):
    """The file decodes, but not to the picture that was saved."""


class DecodedJpeg(NamedTuple):
    pixels: NDArray[np.uint8]
    defect: str | None = None  # what is wrong with a file that is still good to use


def decode_jpeg(content: bytes, *, is_cmyk: bool, check_only: bool = False) -> DecodedJpeg:
    """The RGB pixels as stored. `check_only` reads all the data for less, and may give any pixels."""
    size = {"min_height": 1, "min_width": 1} if check_only else {}
    colours = "CMYK" if is_cmyk else "GRAY" if check_only else "RGB"
    try:
        pixels, warning = simplejpeg.decode_jpeg(content, colours, **size), ""
        if not is_cmyk:
            return DecodedJpeg(pixels)
    except ValueError as error:
        warning = str(error)
    is_cut = "Premature end of JPEG file" in warning or (bool(warning) and not _has_end_marker(content))
    if is_cut:
        content = content.rstrip(b"\0")  # a download that reserved its space
    with JpegImagePlugin.JpegImageFile(io.BytesIO(content + END_MARKER)) as image:
        defect = _judge(content, image, warning, is_cut) if warning else None
        return DecodedJpeg(np.array(image.convert("RGB")), defect)


def _has_end_marker(content: bytes) -> bool:
    return content.rfind(END_MARKER) > content.rfind(_START_OF_SCAN)


def _judge(content: bytes, image: Image.Image, warning: str, is_cut: bool) -> str | None:
    """Raises unless the picture is nearly whole. Returns what is worth telling of it."""
    missing_rows, missing_share = _grey_end(np.asarray(image))
    is_nearly_whole = missing_rows <= max(min(_BLOCK_ROWS, image.height // 2), _MOST_MISSING_ROWS * image.height)
    is_progressive = bool(image.info.get("progressive"))
    if is_cut:
        if not is_nearly_whole or (is_progressive and not _has_fine_detail(content)):
            raise ValueError("the file is truncated, and much of the picture is missing")
        return "lacks its last bytes; the picture is nearly whole and is used"
    if _warns_of_header(content):  # libjpeg gives only its first warning, so look at the picture
        if not is_nearly_whole:
            raise DamagedJpegError("the end of the picture is missing")
        return None

    cause = warning.rpartition("Corrupt JPEG data: ")[2]
    scans = content[content.find(_START_OF_SCAN, _frame_start(content)) : content.rfind(END_MARKER)]
    if surplus := _SURPLUS.search(warning):
        count = int(surplus[1])
        is_holed, is_padding = _ZEROED_SECTOR in scans[:-count], len(set(scans[-count:])) == 1
        if is_padding and not is_holed:
            return None
        is_slight = not is_holed and count <= max(_USUAL_SURPLUS_BYTES, _SLIGHT_SHARE * len(content))
    elif "premature end" in warning:
        # In one unbroken scan, bytes lost anywhere leave as much grey at the end.
        is_unbroken = not is_progressive and _FIRST_RESTART not in scans and _ZEROED_SECTOR not in scans
        is_slight = is_unbroken and missing_share <= _SLIGHT_SHARE
    elif cause != warning or "Inconsistent progression" in warning:
        is_slight = False
    else:
        return None
    if not is_slight:
        raise DamagedJpegError(cause)
    return f"may be slightly damaged ({cause}); it is used"


def _warns_of_header(content: bytes) -> bool:
    try:
        simplejpeg.decode_jpeg_header(content)
    except ValueError:
        return True
    return False


def _frame_start(content: bytes) -> int:
    """Where the metadata ends, which may hold zeros and whole thumbnails."""
    position = 2
    while re.match(rb"\xff[\xe0-\xef\xfe]", content[position : position + 2]):
        position += 2 + int.from_bytes(content[position + 2 : position + 4])
    return position


def _grey_end(pixels: NDArray[np.uint8]) -> tuple[int, float]:
    """How many of the last rows end in libjpeg's filler, and the share of the picture that it takes in those."""
    is_filler = np.asarray(np.isin(np.atleast_3d(pixels[::-1]), (127, 128)).all(axis=2))  # 127 in inverted CMYK
    rows = int(np.append(is_filler[:, -1], False).argmin())
    return rows, int(is_filler[:rows].sum()) / is_filler.size


def _has_fine_detail(content: bytes) -> bool:
    """Whether a progressive file, which fills the whole picture at once and then sharpens it, came near its end."""
    band = _LAST_LUMA_BAND.search(content, _frame_start(content))
    return band is not None and (band[1] == b"\0" or _START_OF_SCAN in content[band.end() :])
