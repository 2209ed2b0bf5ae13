"""With the real CLIP and ResNet-50, which are downloaded on first use."""

import copy
import re
import shutil
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin.launch import load_start
from pleura_node.adaptation.adapt import adapt
from pleura_node.adaptation.held_out import _folds, cross_validate
from pleura_node.adaptation.inputs import PatientFilm, read_inputs
from pleura_node.adaptation.plan import begin, plan
from pleura_node.adaptation.tuning import Tuning
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.evaluation.episodes import run_episodes
from pleura_node.evaluation.evaluate import evaluate
from pleura_node.imaging.film import GREY
from pleura_node.metrics import jaccard
from pleura_node.results.segment import segment_folder
from pleura_node.segmentation.predictor import Predictor
from pleura_node.training.example import Example
from pleura_node.tvgtanet import adapter_training, backbones
from pleura_node.tvgtanet import fit as tvgtanet
from pleura_node.tvgtanet.adapter import Adapter
from pleura_node.tvgtanet.clip import ARCHITECTURE, Clip
from pleura_node.tvgtanet.crf import refine
from pleura_node.tvgtanet.downloads import CLIP, FOLDER_VARIABLE, RESNET, download
from pleura_node.tvgtanet.losses import dense_loss, prototype_loss, statistics_loss
from pleura_node.tvgtanet.network import Branch, Matcher
from pleura_node.tvgtanet.presets import DEFAULT, PAPER
from pleura_node.tvgtanet.pseudo_labels import PseudoLabeller
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import Recipe, read_card
from pleura_shared.model.file import Model
from pleura_shared.phantom import Scanner
from support import read_mask


def test_the_backbones_levels_are_timms_before_the_relu():
    backbone = backbones.ResNet()
    images = backbone.standardise(Example.phantom(0).image[None])
    stages = timm.create_model("resnet50.tv_in1k", pretrained=True, features_only=True).eval()(images)
    levels = [level.cpu() for level in backbone.levels(images.to(best_device()))]
    assert tuple(level.shape[1] for level in levels) == backbone.CHANNELS
    for level, stage in zip((levels[3], levels[9], levels[12]), stages[2:], strict=True):
        assert level.min() < 0
        torch.testing.assert_close(level.relu(), stage, atol=1e-3, rtol=1e-3)


def test_clip_has_quick_gelu_and_equals_open_clips_own_on_words_and_images():
    whole = open_clip.create_model(ARCHITECTURE, str(CLIP.locate()), device=best_device()).eval().requires_grad_(False)
    labeller = PseudoLabeller(["lungs"], ("lungs",), 224)
    visual, film = labeller._visual, torch.rand(1, 1, 224, 224, device=best_device())
    assert type(visual.transformer.resblocks[0].mlp.gelu).__name__ == "QuickGELU"
    ours = visual.ln_post(visual.transformer(labeller._embed(film)))[:, 0] @ visual.proj
    mean, deviation = (film.new_tensor(whole.visual.preprocess_cfg[name])[:, None, None] for name in ("mean", "std"))
    torch.testing.assert_close(ours, whole.encode_image((film - mean) / deviation), atol=1e-3, rtol=1e-3)
    texts = ["lungs", "a longer text about the heart"]
    words = whole.encode_text(open_clip.tokenize(texts).to(best_device()), normalize=True)
    torch.testing.assert_close(Clip().embed(texts), words.cpu(), atol=1e-4, rtol=1e-3)


def test_clips_masks_of_real_films_follow_the_words_and_gain_from_the_crop(public_data):
    folder, backbone = LabelledFolder(public_data / "cxr" / "montgomery"), backbones.Federated(Model.load().network)
    labeller, scores = PseudoLabeller(["left lung", "shoulder"], ("lungs",), 224), []
    for film in map(folder.read, list(folder.images)[:3]):
        image = film.example().image[None].to(best_device())
        masks = *labeller(image), labeller(image, backbone.subject(image))[0]
        scores.append([jaccard(mask.cpu().numpy() > 0, film.masks["lungs"] > 127) for mask in masks])
    lung, shoulder, cropped = np.mean(scores, 0)
    assert cropped > lung > max(0.35, shoulder)


def test_a_sample_of_the_supports_pixels_attends_as_all_of_them_do():
    torch.manual_seed(0)
    features, planes = torch.randn(2, 8, 32, 32), torch.ones(2, 2, 32, 32)
    planes[:, 0, 8:] = 0
    features[:, 0] += 3 * planes[:, 0]
    matcher, maps = Matcher(Adapter(8, 1, 16)), []
    for limit in (None, 1024):
        matcher.take_supports(features, planes, limit)
        maps.append(matcher(features[:1], None)[0])
    assert len(matcher.keys) < 1024
    torch.testing.assert_close(*maps, atol=0.04, rtol=0)


def test_the_attention_alone_finds_even_a_thin_structure():
    torch.manual_seed(0)
    *supports, query = map(Example.phantom, range(4))
    names, backbone = ("heart", "airways"), backbones.Federated(Model.load().network)
    films = adapter_training.Films.of(supports, names)
    (adapter,) = adapter_training.fit_adapters(backbone, (films, films.masks), [], films.masks.new_zeros(2), DEFAULT)
    recipe = Recipe(preset=DEFAULT.name, prompts=names, clip_shares=(0, 0), crf=False)
    branch = Branch(backbone, [adapter], names, recipe, replace(DEFAULT, classifier_share=0))
    branch.take_supports(films)
    heart, airways = branch(query.image[None].to(best_device())).cpu().numpy() > 0
    assert jaccard(heart, query.masks["heart"].numpy() > 0.5) > 0.7
    assert jaccard(airways, query.masks["airways"].numpy() > 0.5) > 0.2


def test_the_adapter_equals_the_papers_layers_in_their_plain_order():
    adapter, features = Adapter(1024, 1, 64), torch.randn(2, 5, 5, 1024)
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
    def share(*fits):
        return begin("lungs", {"lungs": list(fits)}).share

    assert share(0.8) < share(0.94) < share(0.94, 0.6) == share(0.94, 0.94) < share(*[0.94] * 5) < share(0.6)
    assert share(0.6) < share(0.75, 0.75, 0.75) == 1


def test_a_structure_begins_from_the_head_that_fits_it_clearly_best():
    assert begin("lungs", {"lungs": [0.77], "whole_lungs": [0.9]}).head == "whole_lungs"
    assert begin("lungs", {"lungs": [0.87], "whole_lungs": [0.9]}).head == "lungs"
    assert begin("lungs", {"lungs": [0.87] * 5, "whole_lungs": [0.9] * 5}).head == "whole_lungs"
    assert begin("trachea", {"lungs": [0.02], "airways": [0.6]}).head == "airways"
    assert begin("scapulae", {"lungs": [0.2], "airways": [0.0]}).head is None


def test_a_new_structure_does_not_drag_the_known_ones_along():
    start, film = Model.load(), Example.phantom(0)
    corner = functional.pad(torch.ones(40, 40), (0, 216, 0, 216))
    masks = {"lungs": film.masks["whole_lungs"], "heart": film.masks["heart"], "marker": corner}
    known, new = plan(start, [Example(film.image, masks)])
    assert (set(known.heads), set(new.heads)) == ({"lungs", "heart"}, {"marker"})
    assert known.share < 0.4 < new.share == 1
    borrowed = start.network.to(best_device()).heads[start.card.structures.index("whole_lungs")]
    assert torch.equal(known.network.heads[known.heads["lungs"]].fine.weight, borrowed.fine.weight)


def test_tunings_are_averaged_only_with_those_that_began_alike():
    start, film = Model.load(), Example.phantom(0)

    def tuning(head, bias):
        (group,) = plan(start, [Example(film.image, {"lungs": film.masks[head]})])
        fitted = copy.deepcopy(group.network)
        fitted.heads[0].fine.bias.data += bias
        return Tuning(group, fitted)

    own = tuning("lungs", 1)
    found = own.network([tuning("lungs", 2), tuning("heart", 50), tuning("lungs", 6)])
    moved = found.heads[0].fine.bias - own.group.network.heads[0].fine.bias
    assert moved.item() == pytest.approx(3 * own.group.share, abs=1e-4)


def test_a_score_on_the_models_own_masks_is_not_passed_off_as_accuracy():
    predictor = Predictor.load(None)
    images = [Example.phantom(seed).image for seed in range(2)]
    masks = [torch.from_numpy(predictor(image[0].numpy())["lungs"].mask).float() for image in images]
    films = [PatientFilm(image, {"lungs": mask}, name) for image, mask, name in zip(images, masks, "ab", strict=True)]
    scores, _ = cross_validate(Model.load(), films)
    assert "the model's own masks" in scores["lungs"].in_words()


def test_a_patient_is_never_both_fitted_and_scored(tmp_path):
    PhantomSite(Scanner()).write(tmp_path, range(4))
    rows = [f"phantom-000{number},{patient}" for number, patient in enumerate("abab")]
    (tmp_path / "patients.csv").write_text("\n".join(["id,patient", *rows]))
    films, _ = read_inputs(tmp_path, None, GREY, 0)
    folds = [["".join(film.patient for film in part) for part in fold] for fold in _folds(films)]
    assert folds == [["bb", "aa"], ["aa", "bb"]]
    assert not list(_folds(films[:1]))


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
    done = adapt(labelled, out, unlabelled=unseen / "images")
    before, after = (
        {k: v["jaccard"]["mean"] for k, v in evaluate(unseen, m)["structures"].items()} for m in (None, out)
    )
    assert after["lungs"] > before["lungs"] + 10
    assert after["heart"] == pytest.approx(before["heart"])
    assert after["left base"] > 50

    lungs, base = done.scores["lungs"], done.scores["left base"]
    assert (lungs.before, lungs.after) == pytest.approx((before["lungs"], after["lungs"]), abs=8)
    assert (base.films, base.before, base.more_labels_would_pay) == (3, None, True)
    assert re.search(r"lungs: \d\d\.\d before, \d\d\.\d after, on 3 films", "\n".join(done.in_words()))
    assert re.search(r"lungs: It began.*\n.*It has [1-9]\d?% of the vote", "\n".join(done.decisions))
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
    done = adapt(None, tmp_path / "out", unlabelled=phantom_site / "images")
    assert "surest masks" in done.decisions[0]
    assert (done.scores, done.unscored) == ({}, ("lungs", "heart"))
    assert read_card(tmp_path / "out").default_structures == ("lungs", "heart")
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
