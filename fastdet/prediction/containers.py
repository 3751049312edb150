"""Whether a video file is as long as its container says.

FFmpeg ends a cut video without an error, and most containers state no number of frames. But all are chains of chunks
that state their sizes. Each function here takes a chunk's first bytes and gives the distance to the next chunk to look
at, or None where there is nothing more to check.
"""

import os
from collections.abc import Callable
from pathlib import Path

_HEAD_BYTES = 24
_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_EBML_SEGMENT, _EBML_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_ASF_HEADER, _ASF_DATA = b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75"
_MPEG_START, _MPEG_PACK = b"\0\0\1", 0xBA
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"meta", b"sidx", b"styp")
_TRANSPORT_SYNC = b"\x47"


def is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        size, position = os.fstat(file.fileno()).st_size, 0
        chunk_size = _chunk_reader(file.read(_HEAD_BYTES))
        while chunk_size is not None and position < size:
            file.seek(position)
            if not (step := chunk_size(file.read(_HEAD_BYTES).ljust(_HEAD_BYTES, b"\0"))):
                return False
            position += step
    return position > size


def _chunk_reader(head: bytes) -> Callable[[bytes], int | None] | None:
    if head[4:8] in _MP4_BOXES:
        return _mp4_box
    if head.startswith(_TRANSPORT_SYNC):
        return lambda packet: 188 if packet.startswith(_TRANSPORT_SYNC) else None
    by_magic = {b"RIFF": _riff_chunk, _EBML_MAGIC: _ebml_element, _ASF_HEADER: _asf_object, b"\0\0\1\xba": _mpeg_packet}
    if head[:4] not in by_magic and head[4:5] == _TRANSPORT_SYNC:  # a camcorder's packets start with their time
        return lambda packet: 192 if packet[4:5] == _TRANSPORT_SYNC else None
    return by_magic.get(head[:4])


def _mp4_box(head: bytes) -> int | None:
    size = int.from_bytes(head[:4])
    return (int.from_bytes(head[8:16]) if size == 1 else size) if head[4:8] in _MP4_BOXES else None


def _riff_chunk(head: bytes) -> int | None:
    size = int.from_bytes(head[4:8], "little")
    return 8 + size if head.startswith(b"RIFF") and size != 0xFFFFFFFF else None  # the latter when it was piped


def _asf_object(head: bytes) -> int | None:
    return int.from_bytes(head[16:24], "little") if head[:4] in (_ASF_HEADER, _ASF_DATA) else None


def _ebml_element(head: bytes) -> int | None:
    """Matroska and WebM. An id and a size each have as many bytes as their first has leading zeros, and one more."""
    id_bytes = 9 - head[0].bit_length()
    size_bytes = 9 - head[id_bytes].bit_length()
    if id_bytes > 4 or size_bytes > 8:
        return None
    unknown = (1 << 7 * size_bytes) - 1
    size = int.from_bytes(head[id_bytes : id_bytes + size_bytes]) & unknown
    if size == unknown:  # a live recording: go on with the elements inside
        return id_bytes + size_bytes if head[:4] in (_EBML_SEGMENT, _EBML_CLUSTER) else None
    return id_bytes + size_bytes + size


def _mpeg_packet(head: bytes) -> int | None:
    if not head.startswith(_MPEG_START) or head[3] < _MPEG_PACK:
        return None
    if head[3] == _MPEG_PACK:
        return 14 + (head[13] & 7) if head[4] & 0x40 else 12  # MPEG-2, or MPEG-1
    return 6 + int.from_bytes(head[4:6])
