"""The starting weights, from phantoms alone. They cost no privacy, and DP-SGD fails without them."""

import io
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pleura_coordinator.pretraining.muon import muon_step
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output, write_atomically
from pleura_shared.model.card import Card
from pleura_shared.model.dimensions import Dimensions
from pleura_shared.model.file import Model
from pleura_shared.model.losses import discriminator_loss, site_style_loss, supervised_loss
from pleura_shared.model.networks import CoDAFew
from pleura_shared.phantom import STRUCTURES, Chest, Scanner, draw_chest, pose
from pleura_shared.progress import say, track
from pleura_shared.records import check_version

STEPS = 11_000
BATCH = 12
TRANSLATED = 2  # films a batch that are also exposed by a second scanner, to train the translator
POOL = 600  # chests in use at one time: drawing one costs as much as learning from three films
CHECKPOINT_EVERY = 200
CHECKPOINT_VERSION = 1
MUON_RATE, ADAM_RATE, DECAY = 0.015, 0.003, 0.025


def pretrain(out: Path, steps: int = STEPS, seed: int = 0) -> None:
    """Write starting weights to `out`. A stopped job resumes from the checkpoint beside that file."""
    prepare_output(out)
    device = best_device()
    network = CoDAFew(Dimensions(), len(STRUCTURES), sites=1, seed=seed).to(device)
    kernels = {
        name: weight
        for name, weight in network.named_parameters()
        if weight.ndim == 4 and name.startswith(("content", "segmenter.down", "segmenter.up", "decoder.layers"))
    }
    momenta = {name: torch.zeros_like(weight) for name, weight in kernels.items()}
    others = [weight for name, weight in network.named_parameters() if name not in kernels]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=DECAY)

    checkpoint, first = out.with_name(out.name + ".checkpoint"), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        check_version(saved["format_version"], CHECKPOINT_VERSION, checkpoint)
        if saved["job"] != [steps, seed]:
            raise PleuraError(f"{checkpoint} is for [steps, seed] = {saved['job']}. Use those, or delete it.")
        network.load_state_dict(saved["network"])
        adam.load_state_dict(saved["adam"])
        momenta, first = saved["momenta"], saved["done"]
        say(f"Resuming after step {first}.")

    chest = lru_cache(2 * POOL)(lambda number: draw_chest(np.random.default_rng([seed, 0, number])))
    for step in track(range(first, steps), "Pretraining", steps, first):
        films, masks, twins = (part.to(device) for part in _batch(chest, step, np.random.default_rng([seed, 1, step])))
        network.zero_grad()
        _loss(network, films, masks, twins).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        pace = min((step + 1) / 50, 1, (steps - step) / (0.7 * steps))
        adam.param_groups[0]["lr"] = ADAM_RATE * pace
        adam.step()
        for name, weight in kernels.items():
            muon_step(weight, momenta[name], MUON_RATE * pace, DECAY)
        if (step + 1) % CHECKPOINT_EVERY == 0:
            state = {"network": network.state_dict(), "adam": adam.state_dict(), "momenta": momenta}
            torch.save(
                {"format_version": CHECKPOINT_VERSION, "job": [steps, seed], "done": step + 1, **state},
                buffer := io.BytesIO(),
            )
            write_atomically(checkpoint, buffer.getvalue())

    origin = f"Pretrained on drawn phantoms for {steps} steps, with seed {seed}."
    Model(Card(kind="starting", structures=STRUCTURES, sites=("phantoms",), origin=(origin,)), network).save(out)
    checkpoint.unlink(missing_ok=True)


def _batch(chest: Callable[[int], Chest], step: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Films, their masks, and the first few again from other scanners. Each step brings one new chest."""
    newest = step + BATCH
    posed = [pose(chest(int(number)), rng) for number in rng.integers(max(0, newest - POOL), newest, BATCH)]
    exposures = [Scanner.random(rng).expose(one.attenuation, rng) for one in posed + posed[:TRANSLATED]]
    films = torch.from_numpy(np.stack(exposures))[:, None]
    return films[:BATCH], torch.from_numpy(np.stack([one.masks for one in posed])), films[BATCH:]


def _loss(network: CoDAFew, films: Tensor, masks: Tensor, twins: Tensor) -> Tensor:
    """Phantoms come in pairs that differ only in style, so the translator can learn from the right answer."""
    content, style = network.content(films), network.style(twins)
    translated = network.decoder(content[:TRANSLATED], style)
    content = torch.cat([content, network.content(translated[:1].detach().clamp(0, 1))])
    return (
        supervised_loss(network.logits(content), torch.cat([masks, masks[:1]]))
        + (translated - twins).abs().mean()
        + 0.05 * discriminator_loss(network, twins[:1], 0, translated[:1], 0)
        + 0.01 * site_style_loss(network, 0, style, network.discriminator(twins).mean((2, 3)))
    )
