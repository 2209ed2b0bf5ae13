import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from pleura_shared.errors import PleuraError
from pleura_shared.model import weights
from pleura_shared.model.card import METADATA_KEY, STARTING_WEIGHTS, read_card
from pleura_shared.model.dimensions import Dimensions
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew
from pleura_shared.model.segmentation import SegmentationModule


def test_the_bundled_weights_are_small_and_from_phantoms():
    card = read_card(STARTING_WEIGHTS)
    assert (card.kind, card.sites, card.privacy) == ("starting", ("phantoms",), ())
    assert STARTING_WEIGHTS.stat().st_size < 5_000_000


def test_no_layer_keeps_or_shares_batch_statistics():
    network, films = Model.load().network.train(), torch.rand(3, 1, 256, 256)
    assert not list(network.buffers())
    torch.testing.assert_close(network(films)[:1], network(films[:1]), atol=1e-3, rtol=1e-3)


def test_a_saved_model_comes_back_whole(tmp_path):
    model = Model.load()
    model.save(tmp_path / "copy")
    again = Model.load(tmp_path / "copy")
    assert again.card == model.card
    assert torch.equal(weights.flatten(again.network.parameters()), weights.flatten(model.network.parameters()))


def rewritten(path, edit_tensors=dict, **card):
    metadata = json.loads(read_card(STARTING_WEIGHTS).model_dump_json()) | card
    tensors = edit_tensors(safetensors.torch.load_file(STARTING_WEIGHTS))
    safetensors.torch.save_file(tensors, path, {METADATA_KEY: json.dumps(metadata)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: None, "no model file"),
        (lambda path: path.write_bytes(STARTING_WEIGHTS.read_bytes()[:-100]), "cut off"),
        (lambda path: torch.save({}, path), "not a pleura model"),
        (lambda path: rewritten(path, format_version=99, novelty=True), "Upgrade pleura"),
        (lambda path: rewritten(path, structures=["lungs", "../heart"]), "damaged"),
        (lambda path: rewritten(path, lambda tensors: dict(list(tensors.items())[1:])), "do not fit"),
        (lambda path: rewritten(path, lambda tensors: {k: v * torch.nan for k, v in tensors.items()}), "not numbers"),
    ],
)
def test_a_bad_model_file_is_refused_with_the_cause(tmp_path, spoil, message):
    spoil(tmp_path / "model")
    with pytest.raises(PleuraError, match=message):
        Model.load(tmp_path / "model")


@given(st.integers(1, 3), st.integers(1, 4))
def test_weights_survive_the_wire(structures, sites):
    source, target = (CoDAFew(Dimensions(), structures, sites, seed) for seed in (1, 2))
    vector = weights.flatten(source.parameters())
    weights.assign(target.parameters(), weights.decode(weights.encode(vector)))
    assert all(map(torch.equal, source.parameters(), target.parameters()))


def test_a_structure_keeps_the_network_of_the_last_stage_that_labelled_it(tmp_path):
    def trained(model, kind, labelled):
        names = {"structures": model.card.structures, "sites": ("north",)}
        network = model.grown(**names)
        network.content.residual[0].weight.data += 0.05
        model.succeeded_by(network, kind, kind, labelled=labelled, **names).save(tmp_path / kind)
        return Model.load(tmp_path / kind)

    def logits(model, name):
        return SegmentationModule(model, (name,))(torch.linspace(0, 1, 256 * 256).sin().view(1, 1, 256, 256))

    start = Model.load()
    federated = trained(start, "federated", ["lungs", "airways"])
    adapted = trained(federated, "adapted", ["lungs"])
    assert adapted.card.default_structures == ("lungs", "heart", "airways")
    assert torch.equal(logits(adapted, "heart"), logits(start, "heart"))
    assert torch.equal(logits(adapted, "airways"), logits(federated, "airways"))
    assert not torch.equal(logits(adapted, "airways"), logits(start, "airways"))
    assert not torch.equal(logits(adapted, "lungs"), logits(federated, "lungs"))


def test_the_card_states_the_licence_the_network_and_what_is_unmeasured():
    words = "\n".join(Model.load().card.in_words(None))
    assert "Licence: Apache-2.0" in words and "widths 16, 32, 48, 64, 64, on 256 px" in words
    assert "no real labels: clavicles, spine" in words
