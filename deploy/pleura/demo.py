"""`pleura demo`: the whole job, on phantoms."""

import shutil
from functools import partial
from pathlib import Path

from pleura.phantom_sites import PhantomSite
from pleura.simulation import simulate
from pleura_node.adaptation.adapt import adapt
from pleura_node.evaluation.evaluate import evaluate
from pleura_node.outputs import claim_folder
from pleura_node.results.segment import segment_folder
from pleura_node.results.table import tally
from pleura_shared.model.card import STARTING_WEIGHTS, read_card
from pleura_shared.phantom import Scanner
from pleura_shared.progress import say, track

PATIENTS, ROUNDS, LABELLED, UNSEEN = 120, 10, 3, 12
_site = partial(PhantomSite, side=256, tight_lungs=True)
SOURCES = {
    "crisp": _site(Scanner(contrast=5.5, local_contrast=0.9, sharpness=0.6)),
    "dim": _site(Scanner(contrast=2, equalisation=0.5, white=0.55), ("lungs",), bits=10, inverse=True),
    "bright": _site(Scanner(midpoint=0.45, sharpness=-0.6, black=0.15), ("lungs",), bits=14),
}
RECIPIENT = _site(Scanner(midpoint=0.9, contrast=3, equalisation=0.6, noise=0.02), inverse=True, side=768)
_CONTENTS = ["hospitals", "federated.safetensors", "adapted.safetensors", "results"]


def demo(out: Path) -> list[str]:
    """Returns a summary in words."""
    claim_folder(out, ".pleura-demo", _CONTENTS)
    hospitals, federated, adapted, results = (out / name for name in _CONTENTS)
    if hospitals.exists():
        shutil.rmtree(hospitals)

    say("1. Drawing four phantom hospitals, each with its own look. They draw lungs tighter than the bundled weights.")
    sources = [
        site.write(hospitals / name, range(1000 * number, 1000 * number + PATIENTS))
        for number, (name, site) in track(enumerate(SOURCES.items(), 1), "Drawing", len(SOURCES))
    ]
    labelled = RECIPIENT.write(hospitals / "recipient-labelled", range(LABELLED))
    unseen = RECIPIENT.write(hospitals / "recipient", range(LABELLED, LABELLED + UNSEEN))

    say("2. Three of them train together through Flower, at ε = 1.")
    simulate(sources, federated, epsilon=1.0, rounds=ROUNDS)

    say(f"3. The fourth adapts their model with {LABELLED} labelled films.")
    say("\n".join(adapt(labelled, adapted, federated).in_words()))

    say(f"4. It segments {UNSEEN} other films.")
    rows = segment_folder(unseen / "images", results, adapted)
    first, second = evaluate(unseen, federated, STARTING_WEIGHTS), evaluate(unseen, adapted)
    lungs = first["structures"]["lungs"]
    return [
        *read_card(federated).last_run_in_words(),
        f"At the fourth hospital, the lungs' Jaccard index was {lungs['baseline']['mean']:.1f} at the start, "
        f"{lungs['jaccard']['mean']:.1f} after the federation, and "
        f"{second['structures']['lungs']['jaccard']['mean']:.1f} after adapting.",
        f"{tally(rows)}.",
        f"The report is {(results / 'report.html').absolute()}",
    ]
