"""A person's review of one results folder. One thread at a time may use it."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pleura_node.datasets.labelled_film import LabelledFilm
from pleura_node.imaging import header
from pleura_node.imaging.discovery import stamp
from pleura_node.imaging.film import Film, InputFormat, Mask, UnusableFile
from pleura_node.imaging.likeness import Likeness
from pleura_node.outputs import LISTING, RECEIPTS, REVIEWS, TABLE_LOCK
from pleura_node.png import to_png
from pleura_node.results.following import follow, model_masks, read_as_shown
from pleura_node.results.listing import Listing
from pleura_node.results.receipts import Receipt, Receipts, file_checksum
from pleura_node.results.report import film_entry, film_id, page_content
from pleura_node.results.reviews import FilmKey, Label, Review, Reviews
from pleura_node.results.saving import is_complete
from pleura_node.results.table import Row
from pleura_node.review.filing import Filing
from pleura_node.review.patients import listed_patients
from pleura_node.review.runs import from_runs, to_runs
from pleura_node.review.suggestions import Candidate, suggest
from pleura_shared.errors import PleuraError
from pleura_shared.locks import is_held, lock
from pleura_shared.progress import say
from pleura_shared.structures import structure

SUGGESTED = 5
Runs = dict[str, list[int]]  # by structure, on the film as it is shown


@dataclass(frozen=True)
class _OpenFilm:
    id: str
    path: Path
    as_read: Film
    shown: Film

    def stored(self, runs: list[int]) -> Mask:
        return self.shown.orientation.stored(from_runs(runs, self.shown.grey.shape))

    def runs(self, stored: Mask | None) -> list[int] | None:
        return None if stored is None else to_runs(self.shown.orientation.upright(stored))

    @property
    def has_patient(self) -> bool:
        return self.as_read.header is not None and header.patient(self.as_read.header) is not None


class Session:
    """A decision is first stored in the results folder. All else follows from that, and is caught up after a kill."""

    def __init__(self, out: Path, listing: Listing, source: Path, filing: Filing) -> None:
        self.out, self.filing, self._source = out, filing, source
        self._reviews, self._drafts = Reviews(out / REVIEWS), Reviews(out / REVIEWS / "drafts")
        self._take(listing)

    def refresh(self) -> None:
        """Takes up what `pleura segment` has written since."""
        if stamp(self.out / LISTING) != self._stamp:
            self._take(Listing.load(self.out))

    def page(self) -> dict[str, Any]:
        content = page_content(self._listing.rows, self._listing.heading)
        for entry in content["films"]:
            if (receipt := self._receipts.get(entry["id"])) and self._drafts.saved(receipt):
                entry["unsaved"] = True
        return content

    def progress(self) -> dict[str, Any]:
        candidates, labelled = {}, []
        for film, receipt in self._receipts.items():
            assert receipt.likeness
            if not receipt.row.reviewed:
                candidates[film] = Candidate(receipt.likeness, receipt.row.expected_score)
            elif receipt.row.status != "skipped":
                labelled.append(receipt.likeness)
        films = list(candidates)
        suggested = [films[place] for place in suggest(list(candidates.values()), labelled, SUGGESTED)]
        return {"suggested": suggested, "labelled": self.filing.reviews.labelled, "folder": self.filing.root.name}

    def picture(self, film: str) -> bytes:
        return to_png(np.round(self._open(film).shown.grey * 255).astype(np.uint8))

    def account(self, film: str) -> dict[str, Any]:
        """All that the page needs to show a film's masks, and to go on correcting them."""
        opened, receipt = self._open(film), self._receipts[film]
        review, draft = self._reviews.read(receipt), self._drafts.read(receipt)
        labels, drafted = review.labels if review else {}, draft.labels if draft else {}
        masks = model_masks(self.out, receipt) | {name: label.mask for name, label in labels.items()}
        structures = [
            {
                "name": name,
                "colour": structure(name).colour,
                "how": labels[name].how if name in labels else "",
                "saved": opened.runs(masks.get(name)),
                "draft": opened.runs(drafted[name].mask if name in drafted else None),
            }
            for name in dict.fromkeys([*masks, *drafted])
        ]
        height, width = opened.shown.grey.shape
        return {
            "film": film_entry(self._rows[film]) | {"unsaved": bool(drafted)},
            "width": width,
            "height": height,
            "structures": structures,
            "rejected": bool(review and review.rejected),
            "patient": None if opened.has_patient else self._patient(receipt, review),
        }

    def keep_draft(self, film: str, masks: Runs) -> None:
        """Work in progress. It is no label, and changes no result."""
        opened = self._open(film)
        drafted = {name: Label(how="corrected", png=to_png(opened.stored(runs))) for name, runs in masks.items()}
        self._replace_draft(self._receipts[film], drafted)

    def label(self, film: str, masks: Runs, patient: str) -> None:
        """These masks become labels, beside those that the film has already."""
        opened, receipt = self._open(film), self._receipts[film]
        earlier, own = self._reviews.read(receipt), model_masks(self.out, receipt)
        labels = dict(earlier.labels) if earlier else {}
        stored = {name: opened.stored(runs) for name, runs in masks.items()}
        for name, mask in stored.items():
            if name not in {*own, *labels} and self.filing.folder_name(name) != name:
                raise PleuraError(f"{name!r} cannot name a structure.")
            labels[name] = _label(mask, own.get(name), labels.get(name))
        try:  # as `adapt` will read it
            LabelledFilm.of(film, opened.as_read, stored, self._input_format)
        except UnusableFile as reason:
            raise PleuraError(f"Training would refuse it, since {reason}.") from None

        patient = "" if patient == self._listed.get(receipt.row.file) else patient
        self._decide(film, labels, patient=patient)

    def reject(self, film: str) -> None:
        self._decide(film, {}, rejected=True)

    def withdraw(self, film: str) -> None:
        self._decide(film, {})

    def _take(self, listing: Listing) -> None:
        self._listing, self._stamp = listing, stamp(self.out / LISTING)
        self._input_format = InputFormat(colour=listing.colour)
        self._opened: _OpenFilm | None = None
        self._rows = {film_id(row): row for row in listing.rows}
        receipts = Receipts(self.out / RECEIPTS)
        found = {film: receipts.of(row) for film, row in self._rows.items() if row.outputs}
        self._receipts = {film: receipt for film, receipt in found.items() if receipt and receipt.likeness}
        self._listed = listed_patients(self._source, [receipt.row.file for receipt in self._receipts.values()])
        if not self._is_being_segmented():
            self._catch_up()

    def _catch_up(self) -> None:
        """Finishes what a kill cut short, and takes up labels that were made on other results of these films."""
        changed = False
        for film, receipt in self._receipts.items():
            if self.filing.reviews.saved(receipt) > self._reviews.saved(receipt):
                filed = self.filing.reviews.read(receipt)
                assert filed
                self._reviews.write(receipt, filed)
            try:
                changed |= self._carry_out(film)
            except PleuraError as error:
                say(f"The review of {receipt.row.file} is kept, but could not be applied. {error}")
        if changed:
            self._publish()

    def _decide(self, film: str, labels: dict[str, Label], *, rejected: bool = False, patient: str = "") -> None:
        if self._is_being_segmented():
            raise PleuraError("`pleura segment` is writing these results. Your drawing is kept; save it afterwards.")
        receipt = self._receipts[self._open(film).id]
        review = Review(
            film=FilmKey.of(receipt),
            saved=max(time.time_ns(), self._reviews.saved(receipt) + 1),
            labels=labels,
            rejected=rejected,
            patient=patient,
            folder=self.filing.place,
        )
        if labels and self._patient_to_enter(receipt, review):
            self.filing.patients.check()
        self._reviews.write(receipt, review)
        draft = self._drafts.read(receipt)
        drafted = draft.labels if draft and labels else {}
        unsaved = {name: one for name, one in drafted.items() if name not in labels or labels[name].png != one.png}
        self._replace_draft(receipt, unsaved)
        self._carry_out(film)
        self._publish()

    def _carry_out(self, film: str) -> bool:
        """Brings the labelled folder and the film's outputs up to its review. Returns whether its row changed."""
        receipt = self._receipts[film]
        saved, filed = self._reviews.saved(receipt), self.filing.reviews.saved(receipt)
        if not saved:
            return False
        is_followed = receipt.reviewed == saved and is_complete(self.out, receipt)
        if filed < saved or not is_followed:
            review = self._reviews.read(receipt)
            assert review
            # A film that was labelled for another folder stays out of this one, which may be a test set.
            if filed < saved and (filed or review.folder == self.filing.place):
                self.filing.file(receipt, review, self._open(film).path, self._patient_to_enter(receipt, review))
            if not is_followed:
                receipt = follow(self.out, receipt, review, self._open(film).shown, self._listing.extras)
                self._receipts[film] = receipt
        if is_followed and _gist(self._rows[film]) == _gist(receipt.row):
            return False
        self._rows[film] = receipt.row
        return True

    def _publish(self) -> None:
        self._listing.rows = list(self._rows.values())
        with lock(self.out / TABLE_LOCK):
            if stamp(self.out / LISTING) == self._stamp:  # or else `refresh` takes up the newer one
                self._listing.publish(self.out)
                self._stamp = stamp(self.out / LISTING)

    def _replace_draft(self, receipt: Receipt, drafted: dict[str, Label]) -> None:
        if drafted:
            self._drafts.write(receipt, Review(film=FilmKey.of(receipt), saved=time.time_ns(), labels=drafted))
        else:
            self._drafts.remove(receipt)

    def _open(self, film: str) -> _OpenFilm:
        if self._opened and self._opened.id == film:
            return self._opened
        if film not in self._receipts:
            raise PleuraError("These results no longer hold that film. Reload the page.")
        receipt = self._receipts[film]
        path = self._source / receipt.row.file
        try:
            as_read, shown = read_as_shown(path, self._input_format)
        except UnusableFile as reason:
            raise PleuraError(f"{path}: {reason}. If the films have moved, give their folder as --films.") from None
        assert receipt.likeness
        if not (receipt.likeness.matches(Likeness.of(as_read)) or receipt.checksum == file_checksum(path)):
            raise PleuraError(f"{path} is not the film that was segmented. Run `pleura segment` again.")
        self._opened = _OpenFilm(film, path, as_read, shown)
        return self._opened

    def _patient(self, receipt: Receipt, review: Review | None) -> str:
        return (review.patient if review else "") or self._listed.get(receipt.row.file, "")

    def _patient_to_enter(self, receipt: Receipt, review: Review) -> str:
        """A film that is labelled where it lies has its row already."""
        return review.patient if self.filing.holds(self._source / receipt.row.file) else self._patient(receipt, review)

    def _is_being_segmented(self) -> bool:
        return any(map(is_held, self.out.glob(".*-of-*.lock")))


def _label(mask: Mask, models: Mask | None, earlier: Label | None) -> Label:
    """How a person came by a mask is judged here, from its pixels, and is not taken on the page's word."""
    png = to_png(mask)
    if earlier and earlier.png == png:
        return earlier
    if models is not None and np.array_equal(mask, models):
        return Label(how="accepted", png=png)
    is_new = models is None or not models.any() or (earlier is not None and earlier.how == "drawn")
    return Label(how="drawn" if is_new else "corrected", png=png)


def _gist(row: Row) -> tuple[object, ...]:
    """All that a review can change in a row but its notes, to which the table adds."""
    return row.reviewed, row.status, row.ctr, row.measurements, row.outputs
