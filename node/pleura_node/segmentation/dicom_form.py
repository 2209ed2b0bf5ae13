"""A DICOM object that is made once, and filled in for each film. highdicom takes longer over one than the network."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import highdicom as hd
from pydicom import DataElement, Dataset, dcmread
from pydicom.tag import BaseTag

_Place = tuple[tuple[BaseTag, int], ...]  # each sequence on the way, and the item in it
_OUR_UIDS = hd.UID().rpartition(".")[0]
_CLOCK = {"DA": "%Y%m%d", "TM": "%H%M%S.%f", "DT": "%Y%m%d%H%M%S.%f"}


def to_bytes(dataset: Dataset) -> bytes:
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


class Form:
    """Its blanks are the dates, the times, the UIDs that highdicom made up, and the elements with these keywords."""

    def __init__(self, dataset: Dataset, keywords: Sequence[str] = ()) -> None:
        self._encoded = to_bytes(dataset)
        self._blanks = [
            (place, element)
            for place, element in _elements(dataset)
            if element.keyword in keywords
            or (element.VR in _CLOCK and not element.is_empty)
            or (element.VR == "UI" and element.value.startswith(_OUR_UIDS))
        ]

    def filled(self, uids: Mapping[str, str], **values: Sequence[object]) -> Dataset:
        """Each made-up UID gives way to its entry in `uids`, or to a new one. A keyword's values go in in order.

        pydicom parses only the sequences that hold a blank, and writes the rest back as they are.
        """
        dataset, now = dcmread(io.BytesIO(self._encoded)), datetime.now()
        new_uids, given = defaultdict(hd.UID, uids), {keyword: iter(own) for keyword, own in values.items()}
        for place, blank in self._blanks:
            item = dataset
            for tag, index in place:
                item = item[tag].value[index]
            if blank.VR == "UI":
                item.add_new(blank.tag, "UI", new_uids[blank.value])
            elif blank.VR in _CLOCK:
                item.add_new(blank.tag, blank.VR, now.strftime(_CLOCK[blank.VR]))
            else:
                item.add_new(blank.tag, blank.VR, next(given[blank.keyword]))
        dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
        return dataset


def _elements(dataset: Dataset, place: _Place = ()) -> Iterator[tuple[_Place, DataElement]]:
    for element in dataset:
        yield place, element
        for index, item in enumerate(element.value if element.VR == "SQ" else ()):
            yield from _elements(item, (*place, (element.tag, index)))
