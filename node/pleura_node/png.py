"""PNG files of masks and pictures, with a note of what pleura made them from."""

import struct
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from pleura_shared.errors import PleuraError

BY_A_MODEL = "drawn by a model"
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = 33  # bytes: the signature and the IHDR chunk
_NOTE = b"tEXtpleura\0"


def to_png(pixels: NDArray) -> bytes:
    """8-bit grey. A mask becomes 0 and 255; its long runs need no filter, and libpng would take five times as long."""
    if pixels.dtype != bool:
        return cv2.imencode(".png", pixels)[1].tobytes()
    rows, columns = pixels.shape
    lines = np.zeros((rows, 1 + columns), np.uint8)  # each starts with its filter
    np.negative(pixels.view(np.uint8), out=lines[:, 1:])
    header = struct.pack(">2I5B", columns, rows, 8, 0, 0, 0, 0)
    data = imagecodecs.zlibng_encode(lines.data, level=2)  # type: ignore[arg-type]
    return b"".join([_SIGNATURE, _chunk(b"IHDR" + header), _chunk(b"IDAT" + data), _chunk(b"IEND")])


def from_png(content: bytes) -> NDArray[np.bool_]:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE) if content else None
    if pixels is None:
        raise PleuraError("One of this film's masks is damaged. Delete it, and run `pleura segment` again.")
    return pixels > 0


def with_note(png: bytes, note: str) -> bytes:
    """An editor may keep a text chunk, so the note goes with a checksum of the rest of the file."""
    return png[:_HEADER] + _chunk(_NOTE + f"{zlib.crc32(png):08x} {note}".encode()) + png[_HEADER:]


def read_note(path: Path) -> str:
    """Empty unless the file is just as pleura wrote it."""
    try:
        with path.open("rb") as file:
            header, length, start = file.read(_HEADER), int.from_bytes(file.read(4)), file.read(len(_NOTE))
            rest = file.read() if start == _NOTE else b""
    except OSError:
        return ""
    end = length + 4 - len(_NOTE)
    checksum, _, note = rest[:end].decode("latin-1").partition(" ")
    return note if checksum == f"{zlib.crc32(header + rest[end + 4 :]):08x}" else ""


def _chunk(type_and_data: bytes) -> bytes:
    return (len(type_and_data) - 4).to_bytes(4) + type_and_data + zlib.crc32(type_and_data).to_bytes(4)
