"""A results folder. Each film's outputs are followed by a receipt, so that work survives a kill and can be shared."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pleura_node.imaging.film import UnusableFile
from pleura_node.outputs import RESULTS_MARKER, claim_folder, flat_name, to_png
from pleura_node.results.report import to_html
from pleura_node.results.table import Row, to_csv
from pleura_node.segmentation.dicom_objects import to_bytes
from pleura_node.segmentation.film_result import Findings
from pleura_node.segmentation.predictor import Predictor
from pleura_shared import __version__
from pleura_shared.files import write_atomically
from pleura_shared.identity import digest
from pleura_shared.model.card import STARTING_WEIGHTS

_RECEIPTS = ".receipts"
CONTENTS = ["results.csv", "report.html", "masks", "seg", "sr", "overlays", _RECEIPTS]
Outputs = dict[str, tuple[str, bytes]]  # by column: a path with a place for the film's name, and the content


class Store:
    """A `stamp` is any text that changes when its film does."""

    def __init__(self, out: Path, model: Path | None, source: Path | None = None) -> None:
        self.out, self._predictor = out, Predictor.load(model)
        self._model_name = model.name if model else "bundled weights"
        self._maker = f"{__version__} {digest((model or STARTING_WEIGHTS).read_bytes())}"
        claim_folder(out, RESULTS_MARKER, CONTENTS, source)
        (out / _RECEIPTS).mkdir(exist_ok=True)

    def recall(self, file: str, stamp: str) -> Row | None:
        """The film's row, if this model has segmented it as it is now, and its outputs are still here."""
        with suppress(OSError, ValueError, KeyError, TypeError):  # a receipt is only a short cut
            receipt = json.loads(self._receipt(file).read_bytes())
            row = Row(**receipt["row"])
            # After a power cut, a file that had not reached the disk is empty.
            whole = all((self.out / path).stat().st_size for path in row.outputs.values())
            if whole and (receipt["maker"], receipt["stamp"]) == (self._maker, stamp):
                return row
        return None

    def segment(self, file: str, stamp: str, path: Path) -> Row:
        """Segments the film at `path`, in place of whatever was made for `file` before."""
        try:
            row, outputs = _describe(file, Findings(self._predictor, path))
        except UnusableFile as reason:
            row, outputs = Row(file, "skipped", [str(reason)]), {}
        self._withdraw(file)
        for column, (pattern, content) in outputs.items():
            row.outputs[column] = pattern.format(flat_name(file))
            (self.out / row.outputs[column]).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.out / row.outputs[column], content, durable=False)
        receipt = {"maker": self._maker, "stamp": stamp, "row": asdict(row)}
        write_atomically(self._receipt(file), json.dumps(receipt).encode(), durable=False)
        return row

    def rows(self) -> Iterator[Row]:
        """Those of every film that has a receipt, whichever model made it."""
        for path in (self.out / _RECEIPTS).glob("*.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                yield Row(**json.loads(path.read_bytes())["row"])

    def publish(self, rows: list[Row], missing: int = 0) -> None:
        """Writes the table and the report. `missing` counts the films that other shards have yet to do."""
        _note_repeated_uids(rows)
        card = self._predictor.card
        write_atomically(self.out / "results.csv", to_csv(rows, card.structures))
        write_atomically(self.out / "report.html", to_html(rows, card, self._model_name, missing))

    def sweep(self, *others: Path) -> None:
        """Removes what a killed run had half written. Nobody else may be writing."""
        for folder in (*others, *(self.out / name for name in CONTENTS)):
            for partial in folder.rglob(".*.partial"):
                partial.unlink()

    def _receipt(self, file: str) -> Path:
        return self.out / _RECEIPTS / f"{flat_name(file)}.json"

    def _withdraw(self, file: str) -> None:
        """The receipt goes first. An old SEG must not outlive a film that is now skipped."""
        self._receipt(file).unlink(missing_ok=True)
        name, masks = flat_name(file), self.out / "masks"
        stale = [f"masks/{structure.name}/{name}.png" for structure in masks.glob("*")]
        for path in (*stale, f"seg/{name}.dcm", f"sr/{name}.dcm", f"overlays/{name}.jpg"):
            with suppress(FileNotFoundError, NotADirectoryError):
                (self.out / path).unlink()


def _describe(file: str, findings: Findings) -> tuple[Row, Outputs]:
    view = findings.tag("ViewPosition").upper()
    row = Row(file, findings.status, list(findings.reasons), findings.notes, findings.ctr)
    row.view, row.image_uid = view if view in ("PA", "AP") else "", findings.tag("SOPInstanceUID")
    outputs: Outputs = {
        f"{name}_mask": (f"masks/{name}/{{}}.png", to_png(mask)) for name, mask in findings.masks.items()
    }
    outputs["overlay"] = "overlays/{}.jpg", findings.overlay()
    try:
        for column, make in (("seg", findings.seg), ("sr", findings.sr)):
            if dataset := make():
                outputs[column] = f"{column}/{{}}.dcm", to_bytes(dataset)
    except Exception as error:  # one odd header must not end the run, and the error's text may quote it
        row.status = "review"
        row.reasons.append(f"its header is malformed, so its SEG or SR could not be written ({type(error).__name__})")
    return row, outputs


def _note_repeated_uids(rows: list[Row]) -> None:
    by_uid = defaultdict(list)
    for row in rows:
        by_uid[row.image_uid].append(row)
    for image_uid, alike in by_uid.items():
        for row in alike if image_uid and len(alike) > 1 else ():
            row.notes.append(f"duplicate: {alike[row is alike[0]].file} has the same SOPInstanceUID")
