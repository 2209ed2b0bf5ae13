import pytest
import torch

from pleura_coordinator.pretraining import pretrain
from pleura_shared.errors import PleuraError
from pleura_shared.model.file import Model
from pleura_shared.model.weights import flatten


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
