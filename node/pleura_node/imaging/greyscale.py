"""From stored values to grey levels, by DICOM's display pipeline (PS3.3 C.11).

The pipeline runs once over the range of stored values, and the image is then looked up in that table.
"""

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from scipy.special import expit

from pleura_node.imaging.film import Grey, UnusableFile
from pleura_node.imaging.header import text, values

_SAMPLE_SIDE = 200  # statistics come from a grid of about this many pixels a side
_MIN_SPREAD = 0.1  # of the grey scale; a window that gives less is no use


def grey_levels(stored: NDArray[np.integer], header: Dataset) -> tuple[Grey, list[str]]:
    """From 0 (air) to 1 (bone), with notes on what was odd. Padding and shuttered pixels are black."""
    low, high = int(stored.min()), int(stored.max())
    if high - low >= 2**24:
        raise UnusableFile("its pixels have more than 24 bits")
    if stored.dtype.kind == "u" and stored.itemsize <= 2:
        low, index = 0, stored
    else:
        index = np.subtract(stored, low, dtype=np.int32, casting="unsafe")
    levels = np.arange(low, high + 1)
    padding, hidden = _padding(levels, header), _shuttered(stored.shape, header)

    grid = np.s_[:: max(1, min(stored.shape) // _SAMPLE_SIDE)]
    sample = index[grid, grid].ravel() if hidden is None else index[grid, grid][~hidden[grid, grid]]
    sample = sample[~padding[sample]]
    if not sample.size or sample.min() == sample.max():
        raise UnusableFile("the image is blank")

    notes = []
    physical = _modality(levels, header)
    table = _display(physical, header)
    if table is not None and _nearly_flat(table[sample]):
        table = None
        notes.append("its window hides the image, so the pixels' own range was used")
    if table is None:
        darkest, brightest = np.percentile(physical[sample], (0.5, 99.5))
        if darkest == brightest:
            raise UnusableFile("the image is blank")
        table = np.clip((physical - darkest) / (brightest - darkest), 0, 1)

    # MONOCHROME1 and the shape INVERSE describe one inversion, not two.
    inverse, shape = text(header, "PhotometricInterpretation") == "MONOCHROME1", text(header, "PresentationLUTShape")
    if shape and inverse != (shape == "INVERSE"):
        notes.append("its two polarity tags disagree")
    grey = np.where(padding, 0, 1 - table if inverse else table).astype(np.float32)[index]
    if hidden is not None:
        grey[hidden] = 0
    return grey, notes


def _nearly_flat(shown: NDArray) -> bool:
    clipped = max((shown <= 0).mean(), (shown >= 1).mean())
    return bool(np.ptp(np.percentile(shown, (2, 98))) < _MIN_SPREAD or clipped > 0.7)


def _modality(levels: NDArray, header: Dataset) -> NDArray:
    if tables := header.get("ModalityLUTSequence"):
        return _look_up(levels, tables[0], header)
    return levels * float(header.get("RescaleSlope") or 1) + float(header.get("RescaleIntercept") or 0)


def _display(physical: NDArray, header: Dataset) -> NDArray | None:
    """The first VOI table or window, from 0 to 1, or None if there is no valid one."""
    if tables := header.get("VOILUTSequence"):
        shown = _look_up(physical, tables[0], header)
        return shown / max(2 ** int(tables[0].LUTDescriptor[2]) - 1, shown.max())
    centres, widths = values(header, "WindowCenter"), values(header, "WindowWidth")
    if not (centres and widths and float(widths[0]) > 0):
        return None
    centre, width, function = float(centres[0]), float(widths[0]), text(header, "VOILUTFunction")
    if function == "SIGMOID":
        return expit(4 * (physical - centre) / width)
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    return np.clip((physical - centre) / width + 0.5, 0, 1)


def _look_up(inputs: NDArray, item: Dataset, header: Dataset) -> NDArray:
    """pydicom's own look-up fails on 12-bit tables, and is silently wrong on long 8-bit ones."""
    entries, first = int(item.LUTDescriptor[0]) % 2**16 or 2**16, int(item.LUTDescriptor[1])
    if first >= 2**15 and header.get("PixelRepresentation"):
        first -= 2**16
    data = item.LUTData
    if isinstance(data, bytes):
        word = "<u2" if header.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        data = np.frombuffer(data, word if len(data) >= 2 * entries else np.uint8)
    return np.asarray(data, float)[:entries].take(np.round(inputs - first).astype(int), mode="clip")


def _padding(levels: NDArray, header: Dataset) -> NDArray[np.bool_]:
    limits = values(header, "PixelPaddingValue") + values(header, "PixelPaddingRangeLimit")
    if not limits:
        return np.zeros(len(levels), bool)
    return (levels >= min(limits)) & (levels <= max(limits))


def _shuttered(shape: tuple[int, ...], header: Dataset) -> NDArray[np.bool_] | None:
    """The pixels outside the display shutter, whose coordinates count from 1 (PS3.3 C.7.6.11)."""
    if not (shutters := values(header, "ShutterShape")):
        return None
    rows, columns = np.ogrid[1 : shape[0] + 1, 1 : shape[1] + 1]
    hidden = np.zeros(shape, bool)
    if "RECTANGULAR" in shutters:
        hidden |= (columns < header.ShutterLeftVerticalEdge) | (columns > header.ShutterRightVerticalEdge)
        hidden |= (rows < header.ShutterUpperHorizontalEdge) | (rows > header.ShutterLowerHorizontalEdge)
    if "CIRCULAR" in shutters:
        row, column = header.CenterOfCircularShutter
        hidden |= (rows - row) ** 2 + (columns - column) ** 2 > header.RadiusOfCircularShutter**2
    if "POLYGONAL" in shutters:
        corners = np.array(header.VerticesOfThePolygonalShutter, np.int32).reshape(-1, 2)[:, ::-1] - 1
        hidden |= cv2.fillPoly(np.zeros(shape, np.uint8), [corners], (1,)) == 0
    return hidden
