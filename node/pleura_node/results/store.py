"""A results folder. Each film has a receipt, so that work survives a kill, can be shared, and is never lost."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pleura_node.imaging.faults import PassingFault, while_processing
from pleura_node.imaging.film import UnusableFile
from pleura_node.imaging.likeness import Likeness
from pleura_node.outputs import RECEIPTS, RESULTS_CONTENTS, RESULTS_MARKER, claim_folder, write_output
from pleura_node.results.contents import Output, describe
from pleura_node.results.receipts import Receipt, Receipts, Sighting, checksum, file_checksum, skipped_name
from pleura_node.results.replacing import clear
from pleura_node.results.report import to_html
from pleura_node.results.table import NO_EXTRAS, Extras, Row, to_csv
from pleura_node.segmentation.film_result import Findings, read_for
from pleura_node.segmentation.predictor import Predictor
from pleura_shared import __version__
from pleura_shared.errors import PleuraError


class Store:
    """In each method, `file` is a film's name in the table, and `path` is where it lies now."""

    def __init__(
        self,
        out: Path,
        model: Path | None,
        source: Path | None = None,
        structures: str | Iterable[str] | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        self.out, self._extras, self._opened = out, extras, time.time()
        self._predictor = Predictor.load(model, structures)
        if extras.crops and self._predictor.card.recipe:
            raise PleuraError("A model that is TVGTANet alone cannot find the chest, so it makes no crops.")
        self._model, self._model_name = self._predictor.digest, model.name if model else "bundled weights"
        asked = [*self._predictor.structures, extras.identifiers, extras.crops]
        self._maker = f"{__version__} {asked} {self._model}"
        self._receipts = Receipts(out / RECEIPTS)
        claim_folder(out, RESULTS_MARKER, RESULTS_CONTENTS, source)

    def recall(self, file: str, path: Path) -> Row | None:
        """The file's row, if this model has dealt with it as it is now, and its outputs are still here."""
        seen = Sighting.of(path)
        row = self._recall_film(file, path, seen) if seen.stamp else self._recall_offline(file, seen)
        if row is None:
            skipped = self._receipts.read(skipped_name(file))
            if skipped and skipped.maker == self._maker and skipped.has_size_of(seen):
                return skipped.row
        return row

    def recall_twin(self, files: Iterable[str], path: Path) -> Row | None:
        """The row of this very film, if it came before as one of `files`, in any encoding. Raises `UnusableFile`."""
        receipts = [receipt for file in files for receipt in self._current(file).values()]
        if not receipts:
            return None
        with while_processing():
            likeness = Likeness.of(read_for(self._predictor, path))
        return next((one.row for one in receipts if one.likeness and one.likeness.matches(likeness)), None)

    def segment(self, file: str, path: Path) -> Row:
        """Replaces what a model made of this film before, and nothing else. Raises `UnusableFile`."""
        seen = Sighting.of(path)
        with while_processing():
            findings = Findings(self._predictor, path, in_full=self._extras.crops)
            row, outputs = describe(file, findings, self._extras)
            content = file_checksum(path)
        if Sighting.of(path) != seen:  # it changed while it was read, so the next run must not recall it
            content = ""
        self._save(Receipt(self._maker, seen.stamp, row, seen.place, content, findings.likeness), outputs)
        return row

    def skip(self, file: str, path: Path, reason: UnusableFile) -> Row:
        """What was made of a film that is now refused is set aside, lest its SEG be taken for a current one."""
        seen, row = Sighting.of(path), Row(file, "skipped", [str(reason)], model=self._model)
        if not isinstance(reason, PassingFault):
            for earlier in self._receipts.films(file).values():
                if earlier.place == seen.place:
                    clear(self.out, earlier, keep=True)
        self._receipts.write(skipped_name(file), Receipt(self._maker, seen.stamp, row, seen.place))
        return row

    def forget_skip(self, file: str) -> None:
        self._receipts.remove(skipped_name(file))

    def rows(self) -> list[Row]:
        """One for every file that has a receipt, whichever model made it, in order."""
        by_file = {receipt.row.file: receipt.row for receipt in self._receipts}
        return [by_file[file] for file in sorted(by_file)]

    def publish(self, rows: list[Row], missing: int = 0) -> None:
        """Writes the table and the report. `missing` counts the films that other shards have yet to do."""
        _note_repeated_uids(rows)
        card = self._predictor.card
        write_output(self.out / "results.csv", to_csv(rows, self._predictor.structures, self._extras), durable=True)
        page = to_html(rows, card, f"{self._model_name}, SHA-256 {self._model}", missing)
        write_output(self.out / "report.html", page, durable=True)

    def sweep(self, *others: Path) -> None:
        """Removes what a killed run had half written."""
        for folder in (*others, *(self.out / name for name in RESULTS_CONTENTS)):
            for partial in folder.rglob(".*.partial"):
                with suppress(FileNotFoundError):  # another shard's
                    if partial.stat().st_mtime < self._opened:
                        partial.unlink()

    def _recall_film(self, file: str, path: Path, seen: Sighting) -> Row | None:
        receipts = self._current(file)
        for receipt in receipts.values():
            if (receipt.stamp, receipt.place) == (seen.stamp, seen.place):
                return receipt.row
        # A copy, a move or a chmod changes the stamp, but not the content.
        same_size = {name: receipt for name, receipt in receipts.items() if receipt.has_size_of(seen)}
        content = file_checksum(path) if same_size else ""
        for name, receipt in same_size.items():
            if content and receipt.checksum == content:
                self._receipts.write(name, replace(receipt, stamp=seen.stamp, place=seen.place))
                return receipt.row
        return None

    def _recall_offline(self, file: str, seen: Sighting) -> Row | None:
        """Any model's row is better than none, as long as it is plain which film this was."""
        receipts = [one for one in self._receipts.films(file).values() if one.place in (seen.place, "")]
        if len(receipts) != 1 or not self._is_complete(receipts[0]):
            return None
        row = receipts[0].row
        row.notes.append("the film is out of reach, so these are its earlier results")
        return row

    def _current(self, file: str) -> dict[str, Receipt]:
        films = self._receipts.films(file)
        return {name: one for name, one in films.items() if one.maker == self._maker and self._is_complete(one)}

    def _is_complete(self, receipt: Receipt) -> bool:
        try:  # after a power cut, a file that had not reached the disk is empty
            return all((self.out / path).stat().st_size for path in receipt.row.outputs.values())
        except OSError:
            return False

    def _save(self, receipt: Receipt, outputs: dict[str, Output]) -> None:
        """The receipt goes between the old outputs and the new, so a kill leaves no file that it does not explain."""
        row = receipt.row
        name, earlier = self._receipts.name_for(receipt)
        row.outputs = {column: output.path(name) for column, output in outputs.items()}
        receipt.corrected = clear(self.out, earlier, row.outputs.values())
        if kept := [column for column, path in row.outputs.items() if path in receipt.corrected]:
            row.notes.append(f"corrected by hand, and kept: {', '.join(kept)} (the rest is the model's own)")

        files = {row.outputs[column]: output.content for column, output in outputs.items() if column not in kept}
        receipt.written = {path: checksum(content) for path, content in files.items()}
        self._receipts.write(name, receipt)
        for path, content in files.items():
            write_output(self.out / path, content)
        self.forget_skip(row.file)


def _note_repeated_uids(rows: list[Row]) -> None:
    by_uid = defaultdict(list)
    for row in rows:
        if row.image_uid:
            by_uid[row.image_uid].append(row)
    for first, *others in by_uid.values():
        if others:
            first.notes.append(f"duplicate: {others[0].file} has the same SOPInstanceUID")
        for row in others:
            row.notes.append(f"duplicate: {first.file} has the same SOPInstanceUID")
