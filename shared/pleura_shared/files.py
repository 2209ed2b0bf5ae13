"""Writing files so that a crash leaves either the old content or the new."""

import os
import secrets
from pathlib import Path

from pleura_shared.errors import PleuraError


def write_atomically(path: Path, content: bytes, *, private: bool = False, durable: bool = True) -> None:
    """Replace `path`. A private file is its owner's alone from the first byte; a durable one survives a power cut."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    mode = 0o600 if private else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def private_folder(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o700)
    return path


def prepare_output(path: Path) -> None:
    """Fail before long work, not after it, if its result could not be written to `path`."""
    if path.is_dir():
        raise PleuraError(f"{path} is a folder. Name a file, such as {path / 'model.safetensors'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PleuraError(f"You may not write to {path.parent}. Choose another folder.")
