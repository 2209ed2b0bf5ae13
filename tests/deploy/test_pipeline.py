"""pleura inside someone else's program."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

import pleura as api
from pleura_shared.model.file import Model
from support import overlap, phantom, pleura

GREY, TRUTH = phantom()
PIXELS = (GREY * 255).astype(np.uint8)

CALLER = """
import json, logging, os, random, sys, warnings
import monai.data, numpy, PIL.Image, pydicom, torch

def state():
    return [
        dict(os.environ), monai.data.get_track_meta(), PIL.Image.MAX_IMAGE_PIXELS,
        hash(random.getstate()), hash(numpy.random.get_state()[1].tobytes()),
        hash(torch.get_rng_state().numpy().tobytes()),
        torch.get_num_threads(), torch.is_grad_enabled(), pydicom.config.settings.reading_validation_mode,
        repr([one for one in warnings.filters if "dicom" in repr(one)]),
        repr((logging.root.handlers, logging.root.level, logging.getLogger("pydicom").level)),
    ]

before = state()
import pleura
from pleura_node.adaptation import teaching, tuning
from pleura_node.tvgtanet import adapter_training
adapter_training.STEPS = 1
tuning.TUNING = teaching.TEACHING = tuning.Stage("Shortened", 1e-4, 2, 0, 2)
site, work = sys.argv[1:]
pair = f"{site}/images/phantom-0000.dcm", {"lungs": f"{site}/lungs/phantom-0000.png"}
pleura.adapt([pair], f"{work}/model")
pleura.evaluate([pair], f"{work}/model")
pleura.segment_folder(f"{site}/images", f"{work}/results")
print(json.dumps([before, state()]))
"""


def test_calling_pleura_changes_nothing_in_the_callers_process(tmp_path, phantom_site):
    done = subprocess.run([sys.executable, "-c", CALLER, phantom_site, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = json.loads(done.stdout)
    assert after == before


def test_onnx_runtime_gives_our_logits_even_from_two_networks(tmp_path):
    start = Model.load()
    names = {"structures": start.card.structures, "sites": start.card.sites}
    tuned = start.grown(**names)
    tuned.content.residual[0].weight.data *= -1
    start.succeeded_by(tuned, "adapted", "", labelled=["airways"], **names).save(tmp_path / "model")
    pleura("export", "--model", tmp_path / "model", "--out", tmp_path / "model.onnx")

    segmenter, session = api.Segmenter(tmp_path / "model"), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["structures"]) == list(segmenter.structures) == ["lungs", "heart", "airways"]
    assert "256" in json.loads(metadata["preprocessing"])["resize"]
    images = np.stack([segmenter.segment(phantom(seed)[0]).image for seed in range(3)])[:, None]
    for batch in (images, images[:1]):
        ours = segmenter.module(torch.from_numpy(batch)).detach().numpy()
        assert ours.shape == (len(batch), 3, 256, 256)
        np.testing.assert_allclose(session.run(None, {"film": batch})[0], ours, atol=5e-3)
    assert str(Path(api.__file__).parents[2]).encode() not in (tmp_path / "model.onnx").read_bytes()
    assert (tmp_path / "model.onnx").stat().st_mode & 0o077 == 0


def test_tensors_pictures_and_batches_give_the_arrays_masks():
    segmenter, tensor = api.Segmenter(), torch.from_numpy(PIXELS)
    wanted = segmenter.segment(PIXELS).masks["lungs"]
    pictures = Image.fromarray(PIXELS), Image.fromarray(PIXELS).convert("RGBA")
    *found, blank = segmenter.segment_batch([tensor, tensor[None], tensor.expand(3, -1, -1), *pictures, 0 * PIXELS])
    assert all(np.array_equal(one.masks["lungs"], wanted) for one in found)
    assert isinstance(blank, api.UnusableFile)
    batch = segmenter.segment_batch((tensor / 255).expand(2, 1, -1, -1))
    assert [overlap(one.masks["lungs"], wanted) > 0.99 for one in batch] == [True, True]


def test_findings_give_probabilities_and_show_themselves():
    found = api.Segmenter().segment(np.rot90(np.pad(PIXELS, 60)))
    for name, mask in found.masks.items():
        assert 0 <= found.probabilities[name].min() < found.probabilities[name].max() <= 1
        assert overlap(found.probabilities[name] > 0.5, mask) > 0.99
    assert found._repr_jpeg_().startswith(b"\xff\xd8") and "status='review'" in repr(found)
    assert {"Segmenter", "adapt", "Findings"} <= set(dir(api))
