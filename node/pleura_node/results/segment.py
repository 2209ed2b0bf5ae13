"""`pleura segment`: a folder of films to a results folder."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from pleura_node.imaging.film import Film, UnusableFile
from pleura_node.imaging.header import text
from pleura_node.imaging.reader import find_files, read_film
from pleura_node.outputs import RESULTS_MARKER, claim_folder, flat_name, is_results_folder, to_png
from pleura_node.parallel import in_parallel
from pleura_node.prediction import Predictor
from pleura_node.results import dicom_objects
from pleura_node.results.measurement import Mask, Widths, measure, spacing_mm
from pleura_node.results.overlay import draw_overlay
from pleura_node.results.quality import predict_and_judge
from pleura_node.results.report import to_html
from pleura_node.results.table import Row, to_csv
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.progress import track

_CONTENTS = ["results.csv", "report.html", "masks", "seg", "sr", "overlays"]
Outputs = dict[str, tuple[str, bytes]]  # by column: a path with a place for the film's name, and the content


def segment_folder(folder: Path, out: Path, model: Path | None = None) -> list[Row]:
    """Every file gets a row. One that cannot be segmented gets the reason, and the run goes on."""
    files = find_files(folder, skip=is_results_folder)
    if not files:
        raise PleuraError(f"{folder} holds no files.")
    predictor = Predictor.load(model)
    claim_folder(out, RESULTS_MARKER, _CONTENTS, folder)
    rows = list(track(in_parallel(partial(_segment_file, predictor, folder, out), files), "Segmenting", len(files)))
    _note_repeated_uids(rows)
    write_atomically(out / "results.csv", to_csv(rows, predictor.card.structures))
    write_atomically(out / "report.html", to_html(rows, predictor.card, model.name if model else "bundled weights"))
    return rows


def _segment_file(predictor: Predictor, folder: Path, out: Path, path: Path) -> Row:
    file = path.relative_to(folder).as_posix()
    try:
        film = read_film(path, predictor.view)
        verdict = predict_and_judge(predictor, film.small(predictor.view))
    except UnusableFile as reason:
        return Row(file, "skipped", [str(reason)])

    masks = {name: prediction.at_size(*film.grey.shape) for name, prediction in verdict.predictions.items()}
    widths = measure(masks) if verdict.measurable else None
    row = Row(file, "review" if verdict.doubts else "ok", verdict.doubts, list(film.notes))
    row.ctr = widths.ratio if widths else None
    outputs: Outputs = {
        f"{name}_mask": (f"masks/{name}/{{}}.png", to_png(film.orientation.stored(mask).view(np.uint8) * np.uint8(255)))
        for name, mask in masks.items()
    }
    shown = 1 - film.grey if verdict.inverted else film.grey
    outputs["overlay"] = "overlays/{}.jpg", draw_overlay(shown, verdict.predictions, widths)
    if film.header is not None:
        outputs |= _dicom_outputs(film, masks, widths, row)
    for column, (pattern, content) in outputs.items():
        row.outputs[column] = pattern.format(flat_name(file))
        (out / row.outputs[column]).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out / row.outputs[column], content, durable=False)
    return row


def _dicom_outputs(film: Film, masks: dict[str, Mask], widths: Widths | None, row: Row) -> Outputs:
    assert film.header is not None
    outputs: Outputs = {}
    try:
        view = text(film.header, "ViewPosition").upper()
        row.view, row.image_uid = view if view in ("PA", "AP") else "", text(film.header, "SOPInstanceUID")
        spacing, note = spacing_mm(film)
        row.notes += [note] if note else []
        source = dicom_objects.source_header(film)
        outputs["seg"] = "seg/{}.dcm", dicom_objects.to_bytes(dicom_objects.segmentation(film, source, masks))
        if widths:
            report = dicom_objects.measurement_report(film, source, widths, spacing, row.reasons)
            outputs["sr"] = "sr/{}.dcm", dicom_objects.to_bytes(report)
    except Exception as error:  # one odd header must not end the run, and the error's text may quote it
        row.status = "review"
        row.reasons.append(f"its header is malformed, so its SEG or SR could not be written ({type(error).__name__})")
    return outputs


def _note_repeated_uids(rows: list[Row]) -> None:
    by_uid = defaultdict(list)
    for row in rows:
        by_uid[row.image_uid].append(row)
    for image_uid, alike in by_uid.items():
        for row in alike if image_uid and len(alike) > 1 else ():
            row.notes.append(f"duplicate: {alike[row is alike[0]].file} has the same SOPInstanceUID")
