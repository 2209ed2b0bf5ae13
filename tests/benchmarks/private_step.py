"""Our private step against Opacus's own ways to get per-sample gradients, on the same network, films and losses.

A mode counts only if its gradients equal ours. Each side may use every core, and pays for the same augmentation.
"""

import copy
import statistics
import time
import warnings

import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping, wrap_model
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from pleura_node.privacy.mechanism import private_step
from pleura_node.training import objective as terms
from pleura_node.training.augmentation import augment
from pleura_node.training.example import Example
from pleura_node.training.objective import Objective
from pleura_shared.device import best_device
from pleura_shared.model import losses
from pleura_shared.model.file import Model
from pleura_shared.model.weights import flatten
from pleura_shared.protocol.accounting import calibrate
from pleura_shared.structures import DEFAULT, structure

PATIENTS, REPEATS, DEVICE = 32, 3, best_device()
NOISE = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": PATIENTS}


def supervised(logits, masks):
    return losses.supervised_loss(
        logits, masks, torch.tensor([structure(name).loss_weight for name in DEFAULT], device=DEVICE), robust=True
    )


class Losses(nn.Module):
    """One patient's losses as one number, in a form that `vmap` accepts."""

    def __init__(self, network, translating):
        super().__init__()
        self.network, self.translating = network, translating

    def forward(self, plain, varied):
        net, film, here, there = self.network, plain[None, :1], self.network.site_style(0), self.network.site_style(1)
        style, feature = net.style(film), net.discriminator(film).detach().mean((2, 3))
        loss = supervised(net(varied[None, :1]), varied[None, 1:]) + losses.site_style_loss(net, 0, style, feature)
        if not self.translating:
            return loss

        def frozen(module, x):
            return functional_call(module, {name: p.detach() for name, p in module.named_parameters()}, x)

        def real_scores(x):
            scores = here.head(net.discriminator(x))
            return scores.mean(), scores

        content = net.content(film).detach().repeat(2, 1, 1, 1)
        drawn = net.decoder(content, torch.cat([style, there.style.detach()[None]]))
        features, (slope, real) = frozen(net.discriminator, drawn), grad(real_scores, has_aux=True)(film)
        wanted = torch.cat([feature, there.mean_feature.detach()[None]])
        return (
            loss
            + terms.TRANSLATED * supervised(net(drawn[1:]), plain[None, 1:])
            + terms.RECONSTRUCTION * (drawn[:1] - film).abs().mean()
            - terms.ADVERSARIAL * (frozen(here.head, features[:1]) + frozen(there.head, features[1:])).mean() / 2
            + terms.FEATURE_MATCHING * (features.mean((2, 3)) - wanted).abs().mean(1).sum()
            + functional.relu(1 - real).mean()
            + functional.relu(1 + there.head(net.discriminator(drawn[1:].detach()))).mean()
            + losses.GRADIENT_PENALTY * slope.square().sum()
        )


class Segmentation(nn.Module):
    """The layers that the supervised loss reaches. Opacus's hooks need every layer to see the batch."""

    def __init__(self, network):
        super().__init__()
        self.content, self.segmenter, self.heads = network.content, network.segmenter, network.heads
        self.batch = 1
        self.segmenter.position.register_forward_pre_hook(lambda _, grid: grid[0].repeat(self.batch, 1, 1, 1))

    def forward(self, films):
        features = self.segmenter(self.content(films))
        return torch.cat([head(*features) for head in self.heads], 1)


def for_opacus(network):
    """A copy without the channels-last layout, with which vmap fails and Opacus's hooks are silently wrong."""
    network = copy.deepcopy(network).to(memory_format=torch.contiguous_format)
    for weight in network.parameters():
        weight.data = weight.data.flatten().view(weight.shape)  # a kernel with one input channel keeps its old strides
    encoder = network.content

    def encode(images):
        code = encoder.stem(functional.layer_norm(images, images.shape[1:], eps=1e-6))
        return code + encoder.residual(code)

    encoder.forward = encode
    return network


def views(examples):
    planes = [example.planes(DEFAULT) for example in examples]
    return torch.stack(planes).to(DEVICE), torch.stack([augment(one, 0) for one in planes]).to(DEVICE)


def with_vmap(network, translating, chunk):
    module = Losses(for_opacus(network), translating)
    trained = [
        p for group in Objective(module.network, DEFAULT, 0, translating=translating).groups for p in group.parameters
    ]
    names = {id(p): name for name, p in module.named_parameters()}
    optimizer = DPOptimizer(torch.optim.SGD(trained, 0), **NOISE)
    rows = vmap(grad(lambda weights, *inputs: functional_call(module, weights, inputs)), (None, 0, 0), chunk_size=chunk)

    def step(examples):
        optimizer.zero_grad()
        with torch.no_grad():
            found = rows({names[id(p)]: p.detach() for p in trained}, *views(examples))
        for p in trained:
            p.grad_sample = found[names[id(p)]]
        optimizer.step()
        return flatten(p.grad_sample[0] for p in trained)

    return step


def with_mode(network, mode, chunk):
    """Without the site's style code, which spares these modes a little work."""
    inner = Segmentation(for_opacus(network))
    trained, inner.batch = list(inner.parameters()), chunk
    if mode == "ghost":
        module = GradSampleModuleFastGradientClipping(inner, loss_reduction="sum")
        optimizer = DPOptimizerFastGradientClipping(torch.optim.SGD(trained, 0), **NOISE)
    else:
        module, optimizer = (
            wrap_model(inner, mode, loss_reduction="sum", batch_first=True),
            DPOptimizer(torch.optim.SGD(trained, 0), **NOISE),
        )

    def step(examples):
        first = None
        for number, batch in enumerate(views(examples)[1].split(chunk), 1):
            optimizer.zero_grad()
            logits = module(batch[:, :1])
            each = torch.stack([supervised(z[None], one[None, 1:]) for z, one in zip(logits, batch, strict=True)])
            each.sum().backward(retain_graph=mode == "ghost")
            if mode == "ghost":
                found = module.get_norm_sample()[0]
                optimizer.zero_grad()
                module.disable_hooks()
                (each * module.get_clipping_coef().detach()).sum().backward()
                module.enable_hooks()
            else:
                found = flatten(p.grad_sample[0] for p in trained)
            first = found if first is None else first
            optimizer.signal_skip_step(number * chunk < len(examples))
            optimizer.step()
        return first

    return step


def throughput(step, examples):
    seconds = []
    for _ in range(REPEATS):
        start = time.monotonic()
        step(examples)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.monotonic() - start)
    return len(examples) / statistics.median(seconds)


def compare(network, examples, translating):
    objective = Objective(copy.deepcopy(network), DEFAULT, 0, translating=translating)
    gradient, plan = objective.gradient(examples[0], 0), calibrate("0" * 16, 1, 1, sample_rate=1)
    ours = throughput(lambda some: private_step(objective, [[lambda e=e: e] for e in some], plan, PATIENTS), examples)
    print(f"{'With' if translating else 'Without'} the translator, on {DEVICE}. pleura: {ours:.1f} patients/s")
    # Opacus's layer-wise modes cannot follow the gradient penalty, or a layer that sees two views of a patient.
    for mode in ["vmap"] if translating else ["vmap", "hooks", "functorch", "ew", "ghost"]:
        for chunk in (4, 16):
            try:
                step = with_vmap(network, translating, chunk) if mode == "vmap" else with_mode(network, mode, chunk)
                found = step(examples[:chunk])
            except Exception as error:
                print(f"  {mode}, {chunk} at once: fails ({str(error)[:80]})")
                continue
            expected = {"vmap": torch.cat(gradient), "ghost": gradient[0].norm()}.get(mode, gradient[0])
            error, theirs = (found - expected).norm() / expected.norm(), throughput(step, examples)
            verdict = f"pleura is {ours / theirs:.2f} times as fast" if error < 0.01 else f"wrong by {error:.0%}"
            print(f"  {mode}, {chunk} at once: {theirs:.1f} patients/s; {verdict}", flush=True)


def main():
    warnings.simplefilter("ignore")
    network = Model.load().grown(DEFAULT, ("here", "there")).to(DEVICE)
    examples = [Example.phantom(seed) for seed in range(PATIENTS)]
    for translating in (False, True):
        compare(network, examples, translating)


if __name__ == "__main__":
    main()
