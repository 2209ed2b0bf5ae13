"""`pleura export`: a model as ONNX."""

import json
from pathlib import Path

import torch

from pleura_node.segmentation.predictor import Predictor
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output, write_atomically
from pleura_shared.model.card import DISCLAIMER, STARTING_WEIGHTS
from pleura_shared.model.dimensions import SIDE

_OPSET = 18
_PREPROCESSING = {
    "input": f"film: float32, (batch, 1, {SIDE}, {SIDE}), from 0 to 1",
    "grey_levels": "the modality table, then the VOI table or window; inverted for MONOCHROME1, so that bone is bright",
    "orientation": "head at the top, and the patient's left on the right",
    "framing": "flat margins cut off, and the chest filling the image",
    "resize": f"to {SIDE} by {SIDE} by area averaging, without keeping the aspect",
    "output": f"logits: float32, (batch, structures, {SIDE}, {SIDE}); enlarge them bilinearly, and a mask is above 0",
}


def export(out: Path, model: Path | None = None, structures: str | None = None) -> tuple[str, ...]:
    """Returns the structures, in the order of the graph's channels."""
    predictor = Predictor.load(model, structures)
    if out.exists() and out.samefile(model or STARTING_WEIGHTS):
        raise PleuraError(f"{out} is the model itself. Name another file.")
    prepare_output(out)
    program = torch.onnx.export(
        predictor.module.cpu().eval(),
        (torch.zeros(2, 1, SIDE, SIDE),),
        input_names=["film"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        opset_version=_OPSET,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    program.model.metadata_props.update(
        structures=json.dumps(predictor.structures),
        preprocessing=json.dumps(_PREPROCESSING),
        licence=predictor.card.licence,
        privacy=json.dumps(predictor.card.privacy_statement()),
        model_sha256=predictor.digest,
        disclaimer=DISCLAIMER,
    )
    write_atomically(out, program.model_proto.SerializeToString(), private=predictor.card.kind == "adapted")
    return predictor.structures
