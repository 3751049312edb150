"""Whether a video file holds all that its container says.

FFmpeg ends a cut video and skips a hole without an error, and most containers state no number of frames. But all are
chains of chunks that state their sizes. A `Step` takes a chunk's first bytes and gives the distance to the next chunk
to look at, or None where there is nothing more to check.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

Step = Callable[[bytes], int | None]

_HOLE = bytes(4096)  # as an unfinished download or a lost disk block leaves
_HEAD_BYTES = 24
_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_EBML_SEGMENT, _EBML_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_ASF_HEADER, _ASF_DATA = b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75"
_MPEG_START, _MPEG_PACK = b"\0\0\1", 0xBA
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"meta", b"sidx", b"styp")
_TRANSPORT_SYNC = b"\x47"


def is_incomplete(path: Path) -> bool:
    with path.open("rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(_HEAD_BYTES)
        outer = _mp4_box if head[4:8] in _MP4_BOXES else _OUTER_CHUNKS.get(head[:4])
        if outer is not None and _walk(file, size, outer) > size:
            return True
        if (packet := _packet_step(head)) is None or outer is _mp4_box:
            return False
        end = _walk(file, size, packet)
        file.seek(min(end, size))
        return end > size or file.read(len(_HOLE)) == _HOLE


def _walk(file: BinaryIO, size: int, step: Step) -> int:
    """Where the chain of chunks ends."""
    position = 0
    while position < size:
        file.seek(position)
        if not (distance := step(file.read(_HEAD_BYTES).ljust(_HEAD_BYTES, b"\0"))):
            break
        position += distance
    return position


def _packet_step(head: bytes) -> Step | None:
    """For the containers that can be followed from packet to packet."""
    if head.startswith(_EBML_MAGIC):
        return partial(_ebml_element, descend=True)
    if head.startswith(_MPEG_START):
        return _mpeg_packet
    for offset in (0, 4):  # a camcorder's transport packets start with their time
        if head[offset : offset + 1] == _TRANSPORT_SYNC and head[:4] not in _OUTER_CHUNKS:
            return partial(_transport_packet, offset=offset)
    return None


def _transport_packet(head: bytes, *, offset: int) -> int | None:
    return 188 + offset if head[offset : offset + 1] == _TRANSPORT_SYNC else None


def _mp4_box(head: bytes) -> int | None:
    size = int.from_bytes(head[:4])
    return (int.from_bytes(head[8:16]) if size == 1 else size) if head[4:8] in _MP4_BOXES else None


def _riff_chunk(head: bytes) -> int | None:
    size = int.from_bytes(head[4:8], "little")
    return 8 + size if head.startswith(b"RIFF") and size != 0xFFFFFFFF else None  # the latter when it was piped


def _asf_object(head: bytes) -> int | None:
    return int.from_bytes(head[16:24], "little") if head[:4] in (_ASF_HEADER, _ASF_DATA) else None


def _ebml_element(head: bytes, *, descend: bool = False) -> int | None:
    """Matroska and WebM. An id and a size each have as many bytes as their first has leading zeros, and one more."""
    id_bytes = 9 - head[0].bit_length()
    size_bytes = 9 - head[id_bytes].bit_length()
    if id_bytes > 4 or size_bytes > 8:
        return None
    unknown = (1 << 7 * size_bytes) - 1
    size = int.from_bytes(head[id_bytes : id_bytes + size_bytes]) & unknown
    if descend and head[:4] in (_EBML_SEGMENT, _EBML_CLUSTER):
        return id_bytes + size_bytes
    return None if size == unknown else id_bytes + size_bytes + size  # a live recording cannot know its size


def _mpeg_packet(head: bytes) -> int | None:
    if not head.startswith(_MPEG_START) or head[3] < _MPEG_PACK:
        return None
    if head[3] == _MPEG_PACK:
        return 14 + (head[13] & 7) if head[4] & 0x40 else 12  # MPEG-2, or MPEG-1
    return 6 + int.from_bytes(head[4:6])


_OUTER_CHUNKS: dict[bytes, Step] = {b"RIFF": _riff_chunk, _EBML_MAGIC: _ebml_element, _ASF_HEADER: _asf_object}
