"""CoDA-Few's losses, for pretraining, private training and adaptation alike."""

import torch
from monai.losses import DiceLoss
from torch import Tensor
from torch.nn import functional

from pleura_shared.model.networks import CoDAFew, resize

LOSS_SIDE = 128  # masks are compared as shares of each pixel, which keeps their edges' sub-pixel positions
GRADIENT_PENALTY = 10.0
_dice = DiceLoss(sigmoid=True, smooth_nr=1, smooth_dr=1, reduction="none")


def supervised_loss(
    logits: Tensor, masks: Tensor, weights: Tensor | float = 1.0, *, cross_entropy: Tensor | float = 1.0
) -> Tensor:
    """Dice plus `cross_entropy` times that loss, summed over structures and averaged over images.

    `masks` runs from 0 to 1. `weights` is (batch, structures), and 0 where a film has no mask.
    """
    logits = resize(logits, LOSS_SIDE)
    masks = masks if masks.shape[-1] == LOSS_SIDE else resize(masks, LOSS_SIDE)
    entropy = functional.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean((2, 3))
    return ((_dice(logits, masks).flatten(1) + cross_entropy * entropy) * weights).sum(1).mean()


def discriminator_loss(network: CoDAFew, real: Tensor, real_site: int, fake: Tensor, fake_site: int) -> Tensor:
    """The hinge loss, with a penalty on the score's gradient at real images (Mescheder et al., ICML 2018)."""
    real = real.detach().requires_grad_()
    real_scores = network.site_style(real_site).head(network.discriminator(real))
    fake_scores = network.site_style(fake_site).head(network.discriminator(fake.detach()))
    (slope,) = torch.autograd.grad(real_scores.mean(), real, create_graph=True)
    hinge = functional.relu(1 - real_scores).mean() + functional.relu(1 + fake_scores).mean()
    return hinge + GRADIENT_PENALTY * slope.square().sum() / len(real)


def site_style_loss(network: CoDAFew, site: int, style: Tensor, mean_feature: Tensor) -> Tensor:
    """Draws a site's style code and mean discriminator feature towards those of its films."""
    own = network.site_style(site)
    style_distance = (own.style - style.detach()).square().sum(1)
    feature_distance = (own.mean_feature - mean_feature.detach()).square().sum(1)
    return (style_distance + feature_distance).mean()
