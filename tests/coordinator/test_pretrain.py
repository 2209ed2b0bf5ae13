import lzma
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pleura_coordinator.pretraining import pretrain, screening
from pleura_node.imaging.film import Orientation
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import STARTING_WEIGHTS
from pleura_shared.model.file import Model
from pleura_shared.model.screening import ScreeningNetwork
from pleura_shared.model.weights import flatten
from support import ROOT


def test_a_stopped_pretraining_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrain, "CHECKPOINT_EVERY", 2)
    pretrain.pretrain(tmp_path / "whole", steps=4)

    steps, batch = [], pretrain._batch

    def stopping_once(chest, step, rng):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return batch(chest, step, rng)

    monkeypatch.setattr(pretrain, "_batch", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        pretrain.pretrain(tmp_path / "resumed", steps=4)
    with pytest.raises(PleuraError, match="Use those"):
        pretrain.pretrain(tmp_path / "resumed", steps=5)
    pretrain.pretrain(tmp_path / "resumed", steps=4)

    assert steps[4:] == [2, 3]
    whole, resumed = (flatten(Model.load(tmp_path / name).network.parameters()) for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=1e-4, rtol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]


def test_a_checkpoint_of_the_first_version_resumes(tmp_path):
    with lzma.open(ROOT / "tests" / "samples" / "pretraining-1.checkpoint.xz") as sample:
        (tmp_path / "model.checkpoint").write_bytes(sample.read())
    before = torch.load(tmp_path / "model.checkpoint", weights_only=True)["network"]["heads.1.fine.weight"]
    pretrain.pretrain(tmp_path / "model", steps=3)
    model = Model.load(tmp_path / "model")
    assert model.card.structures == ("lungs", "heart")
    assert 0 < (model.network.heads[1].fine.weight - before).abs().max() < 0.01


def test_pretraining_goes_on_from_starting_weights_and_says_so(tmp_path):
    pretrain.pretrain(tmp_path / "model", steps=1, model=STARTING_WEIGHTS)
    start, model = Model.load(), Model.load(tmp_path / "model")
    assert model.card.origin[:-1] == start.card.origin
    assert 0 < (flatten(model.network.parameters()) - flatten(start.network.parameters())).abs().max() < 0.01


def test_the_screening_network_is_taught_the_turn_that_the_node_applies(tmp_path):
    planes = np.random.default_rng(0).random((8, 8, 2))
    for index, flags in enumerate(product((False, True), repeat=3)):
        assert np.array_equal(Orientation(*flags).upright(screening._turned_away(planes, index)[0]), planes[..., 0])
    screening.pretrain_screening(tmp_path / "screening", steps=2)
    trained, fresh = load_file(tmp_path / "screening"), ScreeningNetwork().state_dict()
    assert trained.keys() == fresh.keys()
    assert not any(torch.equal(trained[name], fresh[name]) for name in fresh)
