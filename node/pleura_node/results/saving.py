"""Putting a film's outputs into a results folder."""

from collections.abc import Collection
from pathlib import Path

from pleura_node.outputs import RECEIPTS, write_output
from pleura_node.results.contents import Output
from pleura_node.results.receipts import Receipt, Receipts, checksum, skipped_name
from pleura_node.results.replacing import clear, set_aside


def save(out: Path, receipt: Receipt, outputs: dict[str, Output], overruled: Collection[str] = ()) -> None:
    """The receipt goes between the old outputs and the new, so a kill leaves no file that it does not explain.

    A file that was corrected in place stays, unless its column is `overruled`.
    """
    row, receipts = receipt.row, Receipts(out / RECEIPTS)
    name, earlier = receipts.name_for(receipt)
    row.outputs = {column: output.path(name) for column, output in outputs.items()}
    receipt.corrected = clear(out, earlier, row.outputs.values())
    for path in {row.outputs[column] for column in overruled}.intersection(receipt.corrected):
        set_aside(out, path)
        receipt.corrected.remove(path)
    if kept := [column for column, path in row.outputs.items() if path in receipt.corrected]:
        row.notes.append(f"corrected by hand, and kept: {', '.join(kept)} (the rest is the model's own)")

    files = {row.outputs[column]: output.content for column, output in outputs.items() if column not in kept}
    receipt.written = {path: checksum(content) for path, content in files.items()}
    receipts.write(name, receipt)
    for path, content in files.items():
        write_output(out / path, content)
    receipts.remove(skipped_name(row.file))


def is_complete(out: Path, receipt: Receipt) -> bool:
    try:  # after a power cut, a file that had not reached the disk is empty
        return all((out / path).stat().st_size for path in receipt.row.outputs.values())
    except OSError:
        return False
