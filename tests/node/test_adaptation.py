"""With the real CLIP and ResNet-50, which are downloaded on first use."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.launch import load_start
from pleura_node.adaptation import frozen, pseudo_labels
from pleura_node.adaptation.adapt import adapt
from pleura_node.adaptation.adapter import Adapter
from pleura_node.adaptation.alignment import dense_loss, prototype_loss, statistics_loss
from pleura_node.adaptation.decisions import Decision, tuning_share
from pleura_node.adaptation.pseudo_labels import PseudoLabeller
from pleura_node.evaluation import evaluate, jaccard
from pleura_node.labels.folder import LabelledFolder
from pleura_node.training.example import Example
from pleura_shared.card import read_card
from pleura_shared.errors import PleuraError
from pleura_shared.phantom import Scanner
from support import read_mask


def test_the_backbones_levels_are_timms_before_the_relu():
    images = frozen.standardise(Example.phantom(0).image[None])
    stages = timm.create_model("resnet50.tv_in1k", pretrained=True, features_only=True).eval()(images)
    levels = [level.cpu() for level in frozen.backbone_levels(images.to(frozen.best_device()))]
    assert tuple(level.shape[1] for level in levels) == frozen.CHANNELS
    for level, stage in zip((levels[3], levels[9], levels[12]), stages[2:], strict=True):
        assert level.min() < 0
        torch.testing.assert_close(level.relu(), stage, atol=1e-3, rtol=1e-3)


def test_clip_has_quick_gelu_and_is_fed_as_open_clip_feeds_it(monkeypatch):
    monkeypatch.setattr(pseudo_labels, "CLIP_SIDE", 224)
    visual, film = frozen.clip().visual, torch.rand(1, 1, 224, 224, device=frozen.best_device())
    assert type(visual.transformer.resblocks[0].mlp.gelu).__name__ == "QuickGELU"
    ours = visual.ln_post(visual.transformer(PseudoLabeller(["lungs"])._embed(film)))[:, 0] @ visual.proj
    mean, deviation = (film.new_tensor(visual.preprocess_cfg[name])[:, None, None] for name in ("mean", "std"))
    torch.testing.assert_close(ours, frozen.clip().encode_image((film - mean) / deviation), atol=1e-3, rtol=1e-3)


def test_clips_masks_of_real_films_follow_the_words(public_data):
    folder, labeller = LabelledFolder(public_data / "cxr" / "montgomery"), PseudoLabeller(["left lung", "shoulder"])
    scores = [
        [
            jaccard(mask.cpu().numpy() > 0, film.masks["lungs"] > 127)
            for mask in labeller(film.example().image[None].to(frozen.best_device()))
        ]
        for film in map(folder.read, list(folder.images)[:4])
    ]
    lung, shoulder = np.mean(scores, 0)
    assert lung > max(0.35, shoulder)


def test_the_adapter_equals_the_papers_layers_in_their_plain_order():
    adapter, features = Adapter(1024, 1), torch.randn(2, 5, 5, 1024)
    gated = torch.cat([part * adapter.gate(part.mean((1, 2)))[:, None, None] for part in features.split(512, -1)], -1)
    narrowed = adapter.narrow(gated)
    normal = (narrowed - narrowed.mean((0, 1, 2))) / (narrowed.var((0, 1, 2), unbiased=False) + 1e-5).sqrt()
    torch.testing.assert_close(adapter.eval()(features), adapter.mix(normal.relu()), atol=1e-4, rtol=1e-4)


def test_the_losses_equal_their_formulas():
    torch.manual_seed(0)
    a, b = functional.normalize(torch.randn(2, 2, 4, 4, 8), dim=-1)
    inside = torch.rand(2, 1, 4, 4)
    dense, prototypes = [], []
    for view_a, view_b, mask in zip(a.flatten(1, 2), b.flatten(1, 2), inside.flatten(1), strict=True):
        dense += [-(2 * view_b @ pixel).log_softmax(0)[i] for i, pixel in enumerate(view_a)]
        front_a, front_b, back_b = (w @ v / w.sum() for w, v in ((mask, view_a), (mask, view_b), (1 - mask, view_b)))
        margin = torch.cosine_similarity(front_a, back_b, 0) - torch.cosine_similarity(front_a, front_b, 0)
        prototypes.append(margin.exp().log1p())
    statistics = sum((moment(a, (1, 2)) - moment(b, (1, 2))).abs().mean() for moment in (torch.mean, torch.var))
    torch.testing.assert_close(dense_loss(a, b), torch.stack(dense).mean())
    torch.testing.assert_close(prototype_loss(a, b, inside, 1 - inside), torch.stack(prototypes).mean())
    torch.testing.assert_close(statistics_loss(a, b), statistics)
    assert prototype_loss(a, b, 0 * inside, inside) == 0


def test_the_model_moves_little_where_it_fits_and_fully_where_it_does_not():
    shares = [tuning_share([Decision("lungs", fit, "lungs", 0.4)]) for fit in ([0.94], [0.94] * 5, [0.75])]
    assert shares[0] < shares[1] < shares[2] == 1


def with_another_convention(folder, seeds):
    """The lungs include the heart, and there is a structure that no model has seen."""
    PhantomSite(Scanner()).write(folder, seeds)
    (folder / "left base").mkdir()
    for path in (folder / "lungs").iterdir():
        lungs = read_mask(path)
        Image.fromarray(lungs | read_mask(folder / "heart" / path.name)).save(path)
        rows, columns = np.indices(lungs.shape)
        base = lungs & (columns > np.nonzero(lungs)[1].mean()) & (rows > np.nonzero(lungs)[0].mean())
        Image.fromarray(base).save(folder / "left base" / path.name)
    shutil.rmtree(folder / "heart")
    return folder


def test_adapting_learns_a_convention_and_a_structure_and_keeps_the_rest(tmp_path, phantom_site):
    labelled, unseen = (
        with_another_convention(tmp_path / "a", range(20, 23)),
        with_another_convention(tmp_path / "b", range(6)),
    )
    shutil.copytree(phantom_site / "heart", unseen / "heart")
    out = tmp_path / "local.safetensors"
    adapt(labelled, out, unlabelled=unseen / "images")
    before, after = (
        {k: v["jaccard"]["mean"] for k, v in evaluate(unseen, m)["structures"].items()} for m in (None, out)
    )
    assert after["lungs"] > before["lungs"] + 10
    assert after["heart"] > before["heart"] - 6
    assert after["left base"] > 50

    lungs, heart, _ = read_card(out).fusion
    assert lungs.branch > 0.05  # which it earns by fitting the labelled films alone
    assert heart.branch == 0

    assert out.stat().st_mode & 0o077 == 0
    with pytest.raises(PleuraError, match="never sent"):
        load_start(out)


def test_a_bad_label_stops_adaptation_at_once(tmp_path, phantom_site):
    site = shutil.copytree(phantom_site, tmp_path / "site")
    Image.new("L", (100, 100), 255).save(site / "lungs" / "phantom-0001.png")
    (site / "heart" / "phantom-0002.png").rename(site / "heart" / "typo.png")
    with pytest.raises(PleuraError, match=r"(?s)typo.png: no film.*phantom-0001: its mask in lungs/ is 100 by 100"):
        adapt(site, tmp_path / "out")
