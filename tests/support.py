"""Helpers that several test modules use."""

import csv
import os
import shutil
import socket
import sys
import time
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from typer.main import get_command

from pleura.cli import app
from pleura.phantom_sites import PhantomSite
from pleura_shared.model import weights
from pleura_shared.model.card import STARTING_WEIGHTS
from pleura_shared.model.file import Model
from pleura_shared.phantom import STRUCTURES, Scanner, draw_chest, pose
from pleura_shared.protocol.accounting import calibrate
from pleura_shared.protocol.messages import Round, Scoring
from processes import Command

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "pleura"]


def pleura(*arguments, status=0, timeout=900):
    """Runs the command, and returns all that it printed."""
    command = Command(*arguments)
    try:
        assert command.wait(timeout) == status, command.out + command.err
    finally:
        command.kill()
    assert "Traceback" not in command.err
    return command.out if status == 0 else command.err


def parse(words):
    """The name of the command that these words would run. Raises if they are not valid for it."""
    command, names = get_command(app), []
    while hasattr(command, "commands"):
        names.append(words[len(names)])
        command = command.commands[names[-1]]
    with mock.patch.dict(os.environ):  # --networks sets a variable
        command.make_context(names[-1], list(words[len(names) :]))
    return " ".join(names)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@cache
def phantom(seed=3):
    """A film that is not square, and its true masks."""
    rng = np.random.default_rng(seed)
    chest = pose(draw_chest(rng), rng, 400)
    grey = Scanner().expose(chest.attenuation, rng)
    return grey[:, 10:390], dict(zip(STRUCTURES, chest.masks[:, :, 10:390] > 0.5, strict=True))


def radiograph(grey=None, patient="someone", **site):
    return PhantomSite(Scanner(), **site).radiograph(phantom()[0] if grey is None else grey, patient)


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def read_mask(path):
    return np.asarray(Image.open(path).convert("L")) > 127


def overlap(a, b):
    return (a & b).sum() / (a | b).sum()


def read_results(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


@cache
def plan_of(number=1, epsilon=1.0, rounds=3):
    return calibrate(f"{number:016x}", epsilon, rounds, sample_rate=0.25)


def round_of(plan, number=2, **changes):
    sites, model = ("north", "south"), Model.load()
    structures = model.card.structures
    return Round(
        plan=plan,
        number=number,
        dimensions=model.card.dimensions,
        sites=sites,
        structures=structures,
        translating=number == 1,
        teacher=STARTING_WEIGHTS.read_bytes(),
        weights=weights.encode(weights.flatten(model.grown(structures, sites).parameters())),
    ).model_copy(update=changes)


def scoring_of(plan, **changes):
    asked = round_of(plan)
    fields = {name: getattr(asked, name) for name in ("plan", "dimensions", "sites", "structures", "teacher")}
    return Scoring(**fields, candidates=(asked.weights,) * 2, bounds={"lungs": 4, "heart": 4}).model_copy(
        update=changes
    )


def is_open(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def shorten_adaptation(patch=None):
    """Fewer steps, and a smaller CLIP. Without a `patch` to undo, it is for a process of its own."""
    from pleura_node.adaptation import teaching, tuning
    from pleura_node.tvgtanet import adapter_training, presets

    patch = patch or pytest.MonkeyPatch()
    patch.setattr(adapter_training, "STEPS", 1)
    patch.setitem(presets.PAPER.__dict__, "clip_side", 224)
    for stage in (tuning.TUNING, teaching.TEACHING):
        patch.setitem(stage.__dict__, "max_steps", 2)
