"""With the real CLIP and ResNet-50, which are downloaded on first use."""

import re
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin.launch import load_start
from pleura_node.adaptation.adapt import adapt
from pleura_node.adaptation.decisions import tuning_share
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.evaluation.episodes import run_episodes
from pleura_node.evaluation.evaluate import evaluate
from pleura_node.metrics import jaccard
from pleura_node.results.segment import segment_folder
from pleura_node.training.example import Example
from pleura_node.tvgtanet import adapter_training, backbones
from pleura_node.tvgtanet import fit as tvgtanet
from pleura_node.tvgtanet.adapter import Adapter
from pleura_node.tvgtanet.crf import refine
from pleura_node.tvgtanet.downloads import CLIP, FOLDER_VARIABLE, RESNET, download
from pleura_node.tvgtanet.losses import dense_loss, prototype_loss, statistics_loss
from pleura_node.tvgtanet.presets import PAPER
from pleura_node.tvgtanet.pseudo_labels import PseudoLabeller
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import read_card
from pleura_shared.phantom import Scanner
from support import read_mask


def test_the_backbones_levels_are_timms_before_the_relu():
    images = backbones.standardise(Example.phantom(0).image[None])
    stages = timm.create_model("resnet50.tv_in1k", pretrained=True, features_only=True).eval()(images)
    levels = [level.cpu() for level in backbones.backbone_levels(images.to(backbones.best_device()))]
    assert tuple(level.shape[1] for level in levels) == backbones.CHANNELS
    for level, stage in zip((levels[3], levels[9], levels[12]), stages[2:], strict=True):
        assert level.min() < 0
        torch.testing.assert_close(level.relu(), stage, atol=1e-3, rtol=1e-3)


def test_clip_has_quick_gelu_and_is_fed_as_open_clip_feeds_it():
    labeller = PseudoLabeller(["lungs"], ("lungs",), 224)
    visual, film = labeller._clip.visual, torch.rand(1, 1, 224, 224, device=backbones.best_device())
    assert type(visual.transformer.resblocks[0].mlp.gelu).__name__ == "QuickGELU"
    ours = visual.ln_post(visual.transformer(labeller._embed(film)))[:, 0] @ visual.proj
    mean, deviation = (film.new_tensor(visual.preprocess_cfg[name])[:, None, None] for name in ("mean", "std"))
    torch.testing.assert_close(ours, labeller._clip.encode_image((film - mean) / deviation), atol=1e-3, rtol=1e-3)


def test_clips_masks_of_real_films_follow_the_words(public_data):
    folder, labeller = (
        LabelledFolder(public_data / "cxr" / "montgomery"),
        PseudoLabeller(["left lung", "shoulder"], ("lungs",), 320),
    )
    scores = [
        [
            jaccard(mask.cpu().numpy() > 0, film.masks["lungs"] > 127)
            for mask in labeller(film.example().image[None].to(backbones.best_device()))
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
    one, five, odd_one_out, one_unlike, three_unlike = (
        tuning_share({"lungs": fits}) for fits in ([0.94], [0.94] * 5, [0.94] * 4 + [0.6], [0.75], [0.75] * 3)
    )
    assert one < five == odd_one_out < one_unlike < three_unlike == pytest.approx(1)


def test_the_crf_draws_a_vague_edge_to_the_images():
    image, columns = torch.zeros(1, 256, 256), torch.arange(256.0).expand(1, 256, -1)
    image[..., 128:] = 1
    logits = (columns - 134) / 30
    assert (refine(logits, image)[0, 100] > 0).int().argmax() == pytest.approx(128, abs=2)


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
    decisions = adapt(labelled, out, unlabelled=unseen / "images")
    before, after = (
        {k: v["jaccard"]["mean"] for k, v in evaluate(unseen, m)["structures"].items()} for m in (None, out)
    )
    assert after["lungs"] > before["lungs"] + 10
    assert after["heart"] == pytest.approx(before["heart"])
    assert after["left base"] > 50

    assert re.search(r"lungs: 3 labelled.*\n.*It has 1?[1-9]% of the vote", "\n".join(decisions))
    assert out.stat().st_mode & 0o077 == 0
    with pytest.raises(PleuraError, match="never sent"):
        load_start(out)


def test_a_bad_label_stops_adaptation_at_once(tmp_path, phantom_site):
    site = shutil.copytree(phantom_site, tmp_path / "site")
    Image.new("L", (100, 100), 255).save(site / "lungs" / "phantom-0001.png")
    (site / "heart" / "phantom-0002.png").rename(site / "heart" / "typo.png")
    with pytest.raises(PleuraError, match=r"(?s)typo.png: no film.*phantom-0001: its mask in lungs/ is 100 by 100"):
        adapt(site, tmp_path / "out")


def test_without_a_label_the_models_own_masks_serve_and_do_no_harm(tmp_path, phantom_site, monkeypatch):
    monkeypatch.setattr(tvgtanet, "SUPPORTS", 2)
    decisions = adapt(None, tmp_path / "out", unlabelled=phantom_site / "images")
    assert "surest masks" in decisions[0]
    before, after = (evaluate(phantom_site, model)["structures"] for model in (None, tmp_path / "out"))
    assert all(after[name]["jaccard"]["mean"] > before[name]["jaccard"]["mean"] - 0.5 for name in before)


def red_discs(folder, seeds):
    """Colour pictures that are nothing like a radiograph."""
    for name in ("images", "disc"):
        (folder / name).mkdir(parents=True)
    for seed in seeds:
        rng, (rows, columns) = np.random.default_rng(seed), np.indices((150, 200))
        disc = np.hypot(rows - rng.uniform(50, 100), columns - rng.uniform(50, 150)) < 40
        picture = rng.normal(np.where(disc[..., None], (200, 60, 60), (60, 130, 130)), 15)
        Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(folder / "images" / f"{seed}.png")
        Image.fromarray(disc).save(folder / "disc" / f"{seed}.png")
    return folder


@pytest.fixture
def quick_paper(monkeypatch):
    """The paper's preset with a small CLIP and few steps. `benchmarks/adaptation.py` runs it whole."""
    monkeypatch.setitem(PAPER.__dict__, "clip_side", 224)
    monkeypatch.setattr(adapter_training, "STEPS", 4)


def test_the_papers_preset_takes_any_colour_picture_and_prompt(tmp_path, quick_paper):
    labelled, unseen = red_discs(tmp_path / "a", [0]), red_discs(tmp_path / "b", [1, 2])
    adapt(labelled, tmp_path / "model", prompts={"disc": "red ball"}, preset=PAPER, crf=True)
    assert read_card(tmp_path / "model").recipe.prompts == ("red ball",)
    for row in segment_folder(unseen / "images", tmp_path / "out", tmp_path / "model"):
        assert (
            jaccard(read_mask(tmp_path / "out" / row.outputs["disc_mask"]), read_mask(unseen / "disc" / row.file)) > 0.7
        )


def test_episodes_pool_several_folders(tmp_path, quick_paper):
    scores = run_episodes([red_discs(tmp_path / "a", [0]), red_discs(tmp_path / "b", [1])], episodes=3, shots=1)
    assert 70 < scores["interval"][0] <= scores["miou"] <= scores["interval"][1] < 100
    assert scores["miou"] < scores["fb_iou"]


def test_the_frozen_networks_can_be_carried_in_and_are_checked(tmp_path, monkeypatch):
    download(tmp_path)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    assert {CLIP.locate(), RESNET.locate()} == set(tmp_path.iterdir())
    with RESNET.locate().open("ab") as file:
        file.write(b"0")
    with pytest.raises(PleuraError, match="SHA-256"):
        RESNET.locate()
    CLIP.locate().unlink()
    with pytest.raises(PleuraError, match="pleura download"):
        CLIP.locate()
