"""Why a file gave no film. The reasons are fixed text, for a library's own message may quote the header."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2
from PIL import Image

from pleura_node.imaging.film import MAX_PIXELS, UnusableFile

_NO_MEMORY = "there was not enough memory for it this time"


class PassingFault(UnusableFile):
    """The machine failed, and the file may well be sound. It is worth another try, and no verdict on the film."""


class DamagedFile(UnusableFile):
    """A decoder gave up. Some do so too when they run out of memory, so the file is worth keeping."""


@contextmanager
def while_reading() -> Iterator[None]:
    """Turns whatever goes wrong into an `UnusableFile`. Decoders raise all kinds."""
    try:
        yield
    except UnusableFile:
        raise
    except Image.DecompressionBombError:
        raise UnusableFile(f"its size is over the limit of {MAX_PIXELS // 10**6} million pixels") from None
    except PermissionError:
        raise PassingFault("no permission to read it") from None
    except Exception as error:
        if _is_out_of_memory(error):
            raise PassingFault(_NO_MEMORY) from None
        if isinstance(error, OSError) and error.errno:  # a decoder's OSError has no number
            raise PassingFault(f"it could not be read this time: {error.strerror}") from None
        raise DamagedFile(f"damaged or cut off, and could not be decoded ({type(error).__name__})") from None


@contextmanager
def while_processing() -> Iterator[None]:
    """The same for the work on a film that was read, so that one film never stops the rest."""
    try:
        yield
    except UnusableFile:
        raise
    except Exception as error:
        if _is_out_of_memory(error):
            raise PassingFault(_NO_MEMORY) from error
        raise PassingFault(f"the work on it failed this time ({type(error).__name__})") from error


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem)
