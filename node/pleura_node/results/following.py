"""A film's row and outputs, made again so that they follow a person's review."""

from base64 import b64decode, b64encode
from dataclasses import replace
from pathlib import Path

from pleura_node.imaging.film import Film, InputFormat, Mask
from pleura_node.imaging.reader import read_film
from pleura_node.outputs import RECEIPTS
from pleura_node.png import from_png
from pleura_node.results.contents import Output, describe
from pleura_node.results.receipts import Receipt, Receipts, Unreviewed
from pleura_node.results.reviews import Review
from pleura_node.results.saving import save
from pleura_node.results.table import Extras, Row
from pleura_node.segmentation.delineation import Delineation, FixedMask
from pleura_node.segmentation.measurement import RATIO_OF
from pleura_node.segmentation.screening import screen
from pleura_shared.errors import PleuraError


def read_as_shown(path: Path, input_format: InputFormat) -> tuple[Film, Film]:
    """The film as it was read, and upright as a person should see it. Neither depends on the model's weights."""
    film = read_film(path, input_format)
    return film, film if input_format.colour else screen(film).corrected


def model_masks(out: Path, receipt: Receipt) -> dict[str, Mask]:
    """By structure, on the stored grid."""
    return {name: from_png(b64decode(png)) for name, png in _unreviewed(out, receipt).masks.items()}


def follow(out: Path, receipt: Receipt, review: Review, film: Film, extras: Extras) -> Receipt:
    """`film` is as it is shown. Returns the new receipt."""
    receipts, own = Receipts(out / RECEIPTS), _unreviewed(out, receipt)
    receipt = replace(receipt, unreviewed=own, reviewed=0)
    receipts.write(receipts.name_for(receipt)[0], receipt)  # the model's masks are safe before their files go

    row, outputs = _described(own.row, model_masks(out, receipt), review, film, extras)
    receipt = replace(receipt, row=row, reviewed=review.saved)
    save(out, receipt, outputs, overruled=outputs.keys() & {f"{name}_mask" for name in review.labels})
    return receipt


def _unreviewed(out: Path, receipt: Receipt) -> Unreviewed:
    if receipt.unreviewed:
        return receipt.unreviewed
    try:
        masks = {name: b64encode((out / path).read_bytes()).decode() for name, path in receipt.row.masks.items()}
    except FileNotFoundError:
        raise PleuraError("One of this film's masks is missing. Run `pleura segment` again.") from None
    return Unreviewed(receipt.row, masks)


def _described(
    own: Row, masks: dict[str, Mask], review: Review, film: Film, extras: Extras
) -> tuple[Row, dict[str, Output]]:
    """`own` and `masks` are the model's."""
    masks = {} if review.rejected else masks | {name: label.mask for name, label in review.labels.items()}
    if any(mask.shape != film.stored_shape for mask in masks.values()):
        raise PleuraError("One of this film's masks is not of its size. Delete it, and run `pleura segment` again.")
    by_person = {name: label.how for name, label in review.labels.items()}
    delineation = Delineation(
        film,
        {name: FixedMask(film.orientation.upright(mask)) for name, mask in masks.items()},
        own.model,
        reasons=_still_open(own.reasons, [name for name in masks if name not in by_person], bool(by_person)),
        measurable=own.ctr is not None or by_person.keys() >= set(RATIO_OF),
        expected_score=own.expected_score if by_person.get("lungs", "accepted") == "accepted" else None,
        by_person=by_person,
    )
    if review.rejected:  # the picture stays, so that the film can be found and taken back
        row = replace(own, status="skipped", reasons=["a person rejected it"], notes=[], reviewed=review.in_words())
        row.ctr, row.expected_score, row.measurements, row.size_basis = None, None, {}, ""
        return row, {"overlay": Output("overlays", ".jpg", delineation.overlay())}

    row, outputs = describe(own.file, delineation, replace(extras, crops=extras.crops and "lungs" in masks))
    row.reviewed = review.in_words()
    if settled := [reason for reason in own.reasons if reason not in row.reasons]:
        row.notes.append(f"before a person checked it: {', '.join(settled)}")
    row.reasons = list(dict.fromkeys(row.reasons))
    return row, outputs


def _still_open(reasons: list[str], unchecked: list[str], any_checked: bool) -> list[str]:
    """Once the lungs and the heart are checked, only doubts that name another unchecked structure remain."""
    if not any_checked or set(RATIO_OF).intersection(unchecked):
        return list(reasons)
    return [reason for reason in reasons if any(name.replace("_", " ") in reason for name in unchecked)]
