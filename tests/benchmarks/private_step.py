"""Our private step beside Opacus's ways to get per-sample gradients, and beside a batched step with no privacy.

All have the same network, trained weights, teacher, views and losses, and may use every core.
A mode counts only if its gradients equal ours.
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

from pleura.process import reuse_freed_memory
from pleura_node.privacy.mechanism import private_step
from pleura_node.training.example import Example
from pleura_node.training.objective import Objective
from pleura_node.training.teacher import Teacher
from pleura_shared.device import best_device
from pleura_shared.model.file import Model
from pleura_shared.model.losses import supervised_loss
from pleura_shared.model.networks import CoDAFew, joined, resize
from pleura_shared.model.weights import flatten
from pleura_shared.protocol.accounting import calibrate
from pleura_shared.structures import DEFAULT

PATIENTS, REPEATS, DEVICE = 48, 3, best_device()
NOISE = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": PATIENTS}
START = Model.load()
TEACHER, STRUCTURES = Teacher(Model.load()), START.card.structures


def objective_of(network, kernels, translating=False):
    return Objective(network, STRUCTURES, DEFAULT, TEACHER, 0, translating=translating, kernels=kernels)


LESSONS = objective_of(START.network, False).lessons


def trained_in(network, kernels):
    """Freezes the rest. The site's style code is left out, which spares the others a little work."""
    trained = [weight for group in objective_of(network, kernels).groups[:-1] for weight in group.parameters]
    network.requires_grad_(False)
    return [weight.requires_grad_() for weight in trained]


def batches(examples, size):
    """Films, masks, weights and which are labelled, all varied with seed 0."""
    for first in range(0, len(examples), size):
        some = examples[first : first + size]
        yield [torch.stack(column) for column in zip(*LESSONS(some, [0] * len(some)), strict=True)]


def loss(logits, masks, weights, labelled):
    return supervised_loss(logits, masks, weights, cross_entropy=labelled)


class Segmentation(nn.Module):
    """The layers that the supervised loss reaches. Opacus's hooks need each that learns to be called, on the batch."""

    def __init__(self, network):
        super().__init__()
        self.content, self.segmenter, self.heads = network.content, network.segmenter, network.heads

    def forward(self, films):
        fine, coarse = self.segmenter(self.content(films))
        learning = [head.fine(fine) + resize(head.coarse(coarse), fine.shape[-1]) for head in self.heads[:2]]
        rest = range(2, len(self.heads))
        return torch.cat([*learning, joined(*CoDAFew.head_maps(self, fine, coarse, rest))], 1)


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


def without_privacy(network, kernels, chunk):
    network = copy.deepcopy(network)
    optimizer = torch.optim.SGD(trained_in(network, kernels), 0)

    def step(examples):
        optimizer.zero_grad()
        for films, *targets in batches(examples, chunk):
            loss(network(films), *targets).backward()
        optimizer.step()

    return step


def with_vmap(network, kernels, chunk):
    network = for_opacus(network)
    trained = trained_in(network, kernels)
    names = {id(weight): name for name, weight in network.named_parameters()}
    optimizer = DPOptimizer(torch.optim.SGD(trained, 0), **NOISE)

    def own_loss(weights, film, *targets):
        return loss(functional_call(network, weights, film[None]), *(one[None] for one in targets))

    def step(examples):
        first = None
        for number, batch in enumerate(batches(examples, chunk), 1):
            optimizer.zero_grad()
            with torch.no_grad():
                weights = {names[id(weight)]: weight.detach() for weight in trained}
                found = vmap(grad(own_loss), (None, 0, 0, 0, 0))(weights, *batch)
            for weight in trained:
                weight.grad_sample = found[names[id(weight)]]
            first = flatten(weight.grad_sample[0] for weight in trained) if first is None else first
            optimizer.signal_skip_step(number * chunk < len(examples))
            optimizer.step()
        return first

    return step


def with_mode(network, kernels, chunk, mode):
    network = for_opacus(network)
    trained, inner = trained_in(network, kernels), Segmentation(network)
    if mode == "ghost":
        module = GradSampleModuleFastGradientClipping(inner, loss_reduction="sum")
        optimizer = DPOptimizerFastGradientClipping(torch.optim.SGD(trained, 0), **NOISE)
    else:
        module = wrap_model(inner, mode, loss_reduction="sum", batch_first=True)
        optimizer = DPOptimizer(torch.optim.SGD(trained, 0), **NOISE)

    def step(examples):
        first = None
        for number, (films, *targets) in enumerate(batches(examples, chunk), 1):
            optimizer.zero_grad()
            logits = module(films)
            if mode == "ghost":
                rows = zip(logits, *targets, strict=True)
                each = torch.stack([loss(*(part[None] for part in row)) for row in rows])
                each.sum().backward(retain_graph=True)
                found = module.get_norm_sample()[0]
                optimizer.zero_grad()
                module.disable_hooks()
                (each * module.get_clipping_coef().detach()).sum().backward()
                module.enable_hooks()
            else:
                (len(films) * loss(logits, *targets)).backward()
                found = flatten(weight.grad_sample[0] for weight in trained)
            first = found if first is None else first
            optimizer.signal_skip_step(number * chunk < len(examples))
            optimizer.step()
        return first

    return step


def throughput(step, examples):
    """Patients a second, and processor milliseconds a patient."""
    seconds, spent = [], []
    for _ in range(REPEATS):
        start, used = time.monotonic(), time.process_time()
        step(examples)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.monotonic() - start)
        spent.append(time.process_time() - used)
    return len(examples) / statistics.median(seconds), 1000 * statistics.median(spent) / len(examples)


def ours(objective, examples):
    plan, threads = calibrate("0" * 16, 1, 1, sample_rate=1), torch.get_num_threads()
    torch.set_num_threads(1)  # as a node does
    found = throughput(lambda some: private_step(objective, [[lambda e=e: e] for e in some], plan, 10**6), examples)
    torch.set_num_threads(threads)
    return found


def compare(network, examples, kernels):
    objective = objective_of(copy.deepcopy(network), kernels)
    gradient = torch.cat(objective.gradients(examples[:1], [0])[0][:-1])
    rate, cost = ours(objective, examples)
    print(f"{'With' if kernels else 'Without'} kernels, on {DEVICE}. pleura: {rate:.1f} patients/s, {cost:.1f} ms")
    for mode in ("no privacy", "vmap", "hooks", "functorch", "ew", "ghost"):
        for chunk in (4, 16):
            try:
                make = {"no privacy": without_privacy, "vmap": with_vmap}.get(mode)
                step = make(network, kernels, chunk) if make else with_mode(network, kernels, chunk, mode)
                found = step(examples[:chunk])
            except Exception as error:
                print(f"  {mode}, {chunk} at once: fails ({str(error)[:80]})")
                continue
            expected = gradient.norm() if mode == "ghost" else gradient
            error = 0 if found is None else (found - expected).norm() / expected.norm()
            theirs, their_cost = throughput(step, examples)
            verdict = f"pleura is {rate / theirs:.2f} times as fast" if error < 0.01 else f"wrong by {error:.0%}"
            print(f"  {mode}, {chunk} at once: {theirs:.1f} patients/s, {their_cost:.1f} ms; {verdict}", flush=True)


def main():
    warnings.simplefilter("ignore")
    reuse_freed_memory()
    network = START.grown(STRUCTURES, ("here", "there")).to(DEVICE)
    examples = [Example.phantom(seed) for seed in range(PATIENTS)]
    for kernels in (False, True):
        compare(network, examples, kernels)
    rate, cost = ours(objective_of(network, False, translating=True), examples)
    print(f"With the translator, pleura: {rate:.1f} patients/s, {cost:.1f} ms")


if __name__ == "__main__":
    main()
