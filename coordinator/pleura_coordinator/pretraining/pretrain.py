"""The starting weights, from phantoms alone. They cost no privacy, and DP-SGD fails without them."""

import io
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pleura_coordinator.pretraining.muon import Optimiser
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output, write_atomically
from pleura_shared.model.card import Card
from pleura_shared.model.dimensions import Dimensions
from pleura_shared.model.file import Model
from pleura_shared.model.losses import LOSS_SIDE, discriminator_loss, site_style_loss, supervised_loss
from pleura_shared.model.networks import CoDAFew
from pleura_shared.phantom import STRUCTURES, Body, Scanner, draw_chest, pose
from pleura_shared.progress import say, track
from pleura_shared.records import check_version
from pleura_shared.structures import DEFAULT, structure

STEPS = 11_000
BATCH = 12
TRANSLATED = 2  # films a batch that are also exposed by a second scanner, to train the translator
POOL = 600  # chests in use at one time: drawing one costs as much as learning from three films
CHECKPOINT_EVERY = 200
CHECKPOINT_VERSION = 2
_SITES = ("phantoms",)
HIDDEN = ("content", "segmenter.down", "segmenter.up", "decoder.layers")


def pretrain(out: Path, steps: int = STEPS, seed: int = 0, model: Path | None = None) -> None:
    """Write starting weights to `out`, from random ones or from `model`'s.

    A stopped job resumes from the checkpoint beside that file.
    """
    prepare_output(out)
    start = Model.load(model) if model else None
    if start and (start.card.kind != "starting" or start.card.structures != STRUCTURES[: len(start.card.structures)]):
        raise PleuraError(f"{model} is not from `pleura pretrain`, so pretraining cannot go on from it.")
    checkpoint, device = out.with_name(out.name + ".checkpoint"), best_device()
    saved = _read_checkpoint(checkpoint, [steps, seed]) if checkpoint.exists() else None
    structures, first = (tuple(saved["structures"]), saved["done"]) if saved else (STRUCTURES, 0)
    dimensions = start.card.dimensions if start else Dimensions()
    network = start.grown(structures, _SITES) if start else CoDAFew(dimensions, len(structures), len(_SITES), seed)
    optimiser = Optimiser(network.to(device), HIDDEN, steps)
    if saved:
        network.load_state_dict(saved["network"])
        optimiser.load_state_dict(saved)
        say(f"Resuming after step {first}.")

    chest = lru_cache(2 * POOL)(lambda number: draw_chest(np.random.default_rng([seed, 0, number])))
    for step in track(range(first, steps), "Pretraining", steps, first):
        batch = _batch(chest, step, np.random.default_rng([seed, 1, step]))
        optimiser.descend(_loss(network, structures, *(part.to(device) for part in batch)), step)
        if (step + 1) % CHECKPOINT_EVERY == 0:
            job = {"format_version": CHECKPOINT_VERSION, "job": [steps, seed], "structures": structures}
            state = {"done": step + 1, "network": network.state_dict(), **optimiser.state_dict()}
            torch.save(job | state, buffer := io.BytesIO())
            write_atomically(checkpoint, buffer.getvalue())

    earlier = start.card.origin if start else ()
    origin = (*earlier, f"Pretrained on drawn phantoms for {steps} steps, with seed {seed}.")
    card = Card(kind="starting", dimensions=dimensions, structures=structures, sites=_SITES, origin=origin)
    Model(card, network).save(out)
    checkpoint.unlink(missing_ok=True)


def _read_checkpoint(path: Path, job: list[int]) -> dict[str, Any]:
    saved = torch.load(path, map_location=best_device(), weights_only=True)
    check_version(saved["format_version"], CHECKPOINT_VERSION, path)
    if saved["job"] != job:
        raise PleuraError(f"{path} is for [steps, seed] = {saved['job']}. Use those, or delete it.")
    return {"structures": DEFAULT} | saved  # version 1 knew no others


def _batch(chest: Callable[[int], Body], step: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Films, their masks, and the first few again from other scanners. Each step brings one new chest."""
    newest = step + BATCH
    numbers = rng.integers(max(0, newest - POOL), newest, BATCH).tolist()
    posed = [pose(chest(number), rng, mask_side=LOSS_SIDE) for number in numbers]
    exposures = [Scanner.random(rng).expose(one.attenuation, rng) for one in posed + posed[:TRANSLATED]]
    films = torch.from_numpy(np.stack(exposures))[:, None]
    masks = torch.from_numpy(np.stack([one.masks for one in posed]))
    return films[:BATCH], masks, films[BATCH:]


def _loss(network: CoDAFew, structures: tuple[str, ...], films: Tensor, masks: Tensor, twins: Tensor) -> Tensor:
    """Phantoms come in pairs that differ only in style, so the translator can learn from the right answer."""
    masks = masks[:, [STRUCTURES.index(name) for name in structures]]
    weights = masks.new_tensor([structure(name).pretraining_weight for name in structures])
    content, style = network.content(films), network.style(twins)
    translated = network.decoder(content[:TRANSLATED], style)
    content = torch.cat([content, network.content(translated[:1].detach().clamp(0, 1))])
    return (
        supervised_loss(network.logits(content), torch.cat([masks, masks[:1]]), weights)
        + (translated - twins).abs().mean()
        + 0.05 * discriminator_loss(network, twins[:1], 0, translated[:1], 0)
        + 0.01 * site_style_loss(network, 0, style, network.discriminator(twins).mean((2, 3)))
    )
