"""What a film's findings become in a results folder: a row, and files."""

from dataclasses import dataclass

from pleura_node.png import BY_A_MODEL, to_png, with_note
from pleura_node.results.table import CROPS, IDENTIFIERS, Extras, Row
from pleura_node.segmentation.delineation import Delineation
from pleura_node.segmentation.dicom_form import to_bytes


@dataclass(frozen=True)
class Output:
    folder: str
    suffix: str
    content: bytes

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}{self.suffix}"


def describe(file: str, findings: Delineation, extras: Extras) -> tuple[Row, dict[str, Output]]:
    """The outputs are by column. They have no name yet, so the row does not list them."""
    view = findings.tag("ViewPosition").upper()
    row = Row(
        file,
        findings.status,
        list(findings.reasons),
        list(findings.notes),
        findings.ctr,
        view=view if view in ("PA", "AP") else "",
        image_uid=findings.tag("SOPInstanceUID"),
        model=findings.model,
        expected_score=findings.expected_score,
        measurements=findings.measurements,
        size_basis=findings.size_basis,
    )
    if extras.identifiers:
        row.identifiers = {column: findings.tag(keyword) for column, keyword in IDENTIFIERS.items()}
    outputs = {}
    for name, mask in findings.masks.items():
        png = to_png(mask) if name in findings.by_person else with_note(to_png(mask), BY_A_MODEL)
        outputs[f"{name}_mask"] = Output(f"masks/{name}", ".png", png)
    outputs["overlay"] = Output("overlays", ".jpg", findings.overlay())
    if extras.crops:
        for (column, folder), crop in zip(CROPS.items(), findings.crops(), strict=True):
            outputs[column] = Output(folder, ".png", to_png(crop))

    makers = {"seg": findings.seg, "sr": findings.sr}
    if extras.captures:
        makers["capture"] = findings.capture
    for column, make in makers.items():
        try:
            if dataset := make():
                outputs[column] = Output(column, ".dcm", to_bytes(dataset))
        except (ValueError, TypeError, AttributeError, LookupError) as error:  # its text may quote the header
            row.status = "review"
            row.reasons.append(f"its header is malformed, so it has no {column.upper()} ({type(error).__name__})")
    return row, outputs
