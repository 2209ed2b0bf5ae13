"""A note inside a PNG of what pleura made it from. It holds only until the picture is saved again."""

import zlib
from pathlib import Path

BY_A_MODEL = "drawn by a model"
_HEADER = 33  # bytes: the signature and the IHDR chunk
_START = b"tEXtpleura\0"


def with_note(png: bytes, note: str) -> bytes:
    """An editor may keep a text chunk, so the note goes with a checksum of the rest of the file."""
    chunk = _START + f"{zlib.crc32(png):08x} {note}".encode()
    return b"".join([png[:_HEADER], (len(chunk) - 4).to_bytes(4), chunk, zlib.crc32(chunk).to_bytes(4), png[_HEADER:]])


def read_note(path: Path) -> str:
    """Empty unless the file is just as pleura wrote it."""
    try:
        with path.open("rb") as file:
            header, length, start = file.read(_HEADER), int.from_bytes(file.read(4)), file.read(len(_START))
            rest = file.read() if start == _START else b""
    except OSError:
        return ""
    end = length + 4 - len(_START)
    checksum, _, note = rest[:end].decode("latin-1").partition(" ")
    return note if checksum == f"{zlib.crc32(header + rest[end + 4 :]):08x}" else ""
