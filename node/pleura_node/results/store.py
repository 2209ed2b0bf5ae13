"""A results folder. Each film has a receipt, so that work survives a kill, can be shared, and is never lost."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pleura_node.imaging.faults import PassingFault, while_processing
from pleura_node.imaging.film import UnusableFile
from pleura_node.imaging.likeness import Likeness
from pleura_node.outputs import RECEIPTS, RESULTS_CONTENTS, RESULTS_MARKER, REVIEWS, claim_folder
from pleura_node.results.contents import describe
from pleura_node.results.following import follow, read_as_shown
from pleura_node.results.listing import Listing
from pleura_node.results.receipts import Receipt, Receipts, Sighting, file_checksum, skipped_name
from pleura_node.results.replacing import clear
from pleura_node.results.report import Heading
from pleura_node.results.reviews import Reviews
from pleura_node.results.saving import is_complete, save
from pleura_node.results.table import NO_EXTRAS, Extras, Row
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
        self._source, self._reviews = source, Reviews(out / REVIEWS)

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
        """Replaces what a model made of this film before, and keeps what a person did. Raises `UnusableFile`."""
        seen = Sighting.of(path)
        with while_processing():
            findings = Findings(self._predictor, path, in_full=self._extras.crops)
            row, outputs = describe(file, findings, self._extras)
            content = file_checksum(path)
        if Sighting.of(path) != seen:  # it changed while it was read, so the next run must not recall it
            content = ""
        receipt = Receipt(self._maker, seen.stamp, row, seen.place, content, findings.likeness)
        save(self.out, receipt, outputs)
        if review := self._reviews.read(receipt):
            with while_processing():
                _, film = read_as_shown(path, self._predictor.input_format)
                receipt = follow(self.out, receipt, review, film, self._extras)
        return receipt.row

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
        predictor, card = self._predictor, self._predictor.card
        model = " ".join([f"Model: {self._model_name}, SHA-256 {self._model} ({card.kind}).", *card.origin])
        heading = Heading([model, *card.privacy_statement()], missing)
        source = str(self._source.resolve()) if self._source else None
        listing = Listing(
            rows, list(predictor.structures), self._extras, heading, source, predictor.input_format.colour
        )
        listing.publish(self.out)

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
        if len(receipts) != 1 or not is_complete(self.out, receipts[0]):
            return None
        row = receipts[0].row
        row.notes.append("the film is out of reach, so these are its earlier results")
        return row

    def _current(self, file: str) -> dict[str, Receipt]:
        return {name: one for name, one in self._receipts.films(file).items() if self._is_current(one)}

    def _is_current(self, receipt: Receipt) -> bool:
        follows_its_review = receipt.reviewed == self._reviews.saved(receipt)
        return receipt.maker == self._maker and follows_its_review and is_complete(self.out, receipt)
