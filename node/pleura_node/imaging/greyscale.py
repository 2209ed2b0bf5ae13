"""From stored values to grey levels, by DICOM's display pipeline (PS3.3 C.11).

The pipeline runs once over the range of stored values, and the image is then looked up in that table.
"""

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from pleura_node.imaging.film import Grey, Mask, UnusableFile
from pleura_node.imaging.header import items, number, numbers, text, values
from pleura_node.imaging.shutter import shuttered

_MAX_BITS = 24
_SAMPLE_SIDE = 200  # statistics come from a grid of about this many pixels a side
_OWN_RANGE = (0.5, 99.5)  # percentiles
# A window is no use if it spreads the image over less of the grey scale, or clips more of it at one end.
_MIN_SPREAD, _MAX_CLIPPED = 0.1, 0.7
# A shutter or padding may hide more of the image only if what it hides is much flatter than what it leaves.
_MAX_HIDDEN_ON_TRUST, _MAX_HIDDEN_CONTRAST = 0.5, 0.5


def grey_levels(stored: NDArray[np.integer], header: Dataset) -> tuple[Grey, list[str]]:
    """From 0 (air) to 1 (bone), with notes on what was odd. Padding and shuttered pixels are black."""
    low, high = int(stored.min()), int(stored.max())
    if high - low >= 2**_MAX_BITS:
        raise UnusableFile(f"its pixels have more than {_MAX_BITS} bits")
    if stored.dtype.kind == "u" and stored.itemsize <= 2:
        low, index = 0, stored
    else:
        index = np.subtract(stored, low, dtype=np.int32, casting="unsafe")
    levels, notes = np.arange(low, high + 1), []

    grid = np.s_[:: max(1, min(stored.shape) // _SAMPLE_SIDE)]
    sample = index[grid, grid]
    hidden = shuttered(stored.shape, header)
    if hidden is not None and _hides_the_image(hidden[grid, grid], sample):
        hidden = None
        notes.append("its shutter hides the image, and was ignored")
    sample = sample.ravel() if hidden is None else sample[~hidden[grid, grid]]
    padding = _padding(levels, header)
    if _hides_the_image(padding[sample], sample):
        padding[:] = False
        notes.append("its padding values hide the image, and were ignored")
    sample = sample[~padding[sample]]
    if sample.min() == sample.max():
        raise UnusableFile("the image is blank")

    physical = _modality(levels, header)
    if not np.ptp(physical[sample]):
        physical = levels
    table = _display(physical, header)
    if table is not None and _nearly_flat(table[sample]):
        table = None
        notes.append("its window hides the image, so the pixels' own range was used")
    if table is None:
        darkest, brightest = np.percentile(physical[sample], _OWN_RANGE)
        if darkest == brightest:
            raise UnusableFile("the image is blank")
        table = np.clip((physical - darkest) / (brightest - darkest), 0, 1)

    # MONOCHROME1 and the shape INVERSE describe one inversion, not two.
    inverse, shape = text(header, "PhotometricInterpretation") == "MONOCHROME1", text(header, "PresentationLUTShape")
    if shape and inverse != (shape == "INVERSE"):
        notes.append("its two polarity tags disagree")
    grey = _applied(np.where(padding, 0, 1 - table if inverse else table).astype(np.float32), index)
    if hidden is not None:
        grey[hidden] = 0
    return grey, notes


def _applied(table: Grey, index: NDArray[np.integer]) -> Grey:
    """OpenCV is three times as quick as NumPy, but its table must cover the whole type."""
    if index.dtype not in (np.uint8, np.uint16):
        return table[index]
    return np.asarray(cv2.LUT(index, np.pad(table, (0, 256**index.itemsize - len(table)))), np.float32)


def _hides_the_image(hidden: Mask, sample: NDArray) -> bool:
    if hidden.mean() <= _MAX_HIDDEN_ON_TRUST:
        return False
    return bool(hidden.all() or sample[hidden].std() > _MAX_HIDDEN_CONTRAST * sample[~hidden].std())


def _nearly_flat(shown: NDArray) -> bool:
    clipped = max((shown <= 0).mean(), (shown >= 1).mean())
    return bool(np.ptp(np.percentile(shown, (2, 98))) < _MIN_SPREAD or clipped > _MAX_CLIPPED)


def _modality(levels: NDArray, header: Dataset) -> NDArray:
    if table := _first_table(header, "ModalityLUTSequence"):
        return _look_up(levels, *table[:2])
    return levels * (number(header, "RescaleSlope") or 1) + (number(header, "RescaleIntercept") or 0)


def _display(physical: NDArray, header: Dataset) -> NDArray | None:
    """The first VOI table or window, from 0 to 1, or None if there is no valid one."""
    if table := _first_table(header, "VOILUTSequence"):
        entries, first, bits = table
        shown = _look_up(physical, entries, first)
        return shown / max(2**bits - 1, shown.max(), 1)
    centre, width = number(header, "WindowCenter"), number(header, "WindowWidth")
    if centre is None or width is None or width <= 0:
        return None
    function = text(header, "VOILUTFunction")
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (physical - centre) / width)
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    return np.clip((physical - centre) / width + 0.5, 0, 1)


def _first_table(header: Dataset, keyword: str) -> tuple[NDArray, int, int] | None:
    """Its entries, the input that the first stands for, and their bits. None if it is absent or incomplete.

    pydicom's own look-up fails on 12-bit tables, and is silently wrong on long 8-bit ones.
    """
    item = next(iter(items(header, keyword)), Dataset())
    descriptor, data = numbers(item, "LUTDescriptor"), values(item, "LUTData")
    if len(descriptor) != 3 or not data:
        return None
    count, first, bits = map(int, descriptor)
    count = count % 2**16 or 2**16
    if first >= 2**15 and header.get("PixelRepresentation"):
        first -= 2**16
    if not isinstance(data[0], bytes):
        entries = np.asarray(data)
    elif len(data[0]) >= 2 * count:
        entries = np.frombuffer(data[0], "<u2" if header.file_meta.TransferSyntaxUID.is_little_endian else ">u2", count)
    else:
        entries = np.frombuffer(data[0], np.uint8)
    return (entries[:count].astype(float), first, min(bits, 16)) if len(entries) >= count - 1 else None


def _look_up(inputs: NDArray, entries: NDArray, first: int) -> NDArray:
    return entries.take(np.round(inputs - first).astype(int), mode="clip")


def _padding(levels: NDArray, header: Dataset) -> Mask:
    limits = numbers(header, "PixelPaddingValue") + numbers(header, "PixelPaddingRangeLimit")
    if not limits:
        return np.zeros(len(levels), bool)
    return (levels >= min(limits)) & (levels <= max(limits))
