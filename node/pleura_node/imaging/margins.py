"""Flat margins: padding, collimator blades, or the page that a film was pasted on."""

import numpy as np

from pleura_node.imaging.film import Frame, Grey

_SAMPLES = 48  # along a line
_FLAT = 0.012  # the most that a flat line varies, as a share of the film's range
_MIN_KEPT = 32  # pixels
_MAX_NESTED = 4  # margins within margins


def without_flat_margins(grey: Grey) -> Frame:
    """A film gives the same pixels whether or not a flat border was put round it."""
    top, left, (bottom, right) = 0, 0, grey.shape
    tolerance = _FLAT * float(np.ptp(grey[:: 1 + bottom // _SAMPLES, :: 1 + right // _SAMPLES]))
    for _ in range(_MAX_NESTED):
        before = top, left, bottom, right
        top, bottom = (top + edge for edge in _varied(grey[top:bottom, left:right], tolerance))
        left, right = (left + edge for edge in _varied(grey[top:bottom, left:right].T, tolerance))
        if (top, left, bottom, right) == before:
            break
    rows, columns = grey.shape
    return Frame(left / columns, top / rows, right / columns, bottom / rows)


def _varied(lines: Grey, tolerance: float) -> tuple[int, int]:
    """From the first line that is not flat, to just past the last."""
    samples = lines[:, :: 1 + lines.shape[1] // _SAMPLES]
    varied = np.flatnonzero(np.ptp(samples, axis=1) > tolerance)
    if len(varied) < _MIN_KEPT:
        return 0, len(lines)
    return int(varied[0]), int(varied[-1]) + 1
