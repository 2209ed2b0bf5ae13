"""The commands that make and check models."""

import logging
import warnings
from pathlib import Path
from typing import Annotated

import typer

from pleura.cli.options import (
    Epsilon,
    Json,
    KeepNames,
    ModelIn,
    ModelOut,
    OneFilm,
    Rounds,
    Structures,
    Translator,
    examples,
    show,
    show_json,
)
from pleura.process import reuse_freed_memory
from pleura_shared.errors import PleuraError

app = typer.Typer()


@app.command(epilog=examples("demo --out pleura-demo"))
def demo(out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("pleura-demo")) -> None:
    """Run the whole job on drawn phantoms, in about two minutes."""
    from pleura.demo import demo

    show(demo(out))


@app.command(epilog=examples("simulate north/ south/ east/ --epsilon 1 --out federated.safetensors"))
def simulate(
    folders: Annotated[list[Path], typer.Argument(metavar="LABELLED...", help="Folder names are site names.")],
    out: ModelOut,
    epsilon: Epsilon = 1.0,
    rounds: Rounds = None,
    model: ModelIn = None,
    translator: Translator = True,
    schedule: Annotated[bool, typer.Option(help="Hold each reply until its slot ends, as a real site does.")] = False,
    one_film_per_patient: OneFilm = False,
    keep_names: KeepNames = False,
) -> None:
    """Run a real federation on this machine.

    Its ledgers are temporary.
    """
    from pleura.simulation import simulate
    from pleura_shared.model.card import read_card

    simulate(
        folders,
        out,
        epsilon=epsilon,
        rounds=rounds,
        start=model,
        translator=translator,
        schedule=schedule,
        one_film_per_patient=one_film_per_patient,
        keep_names=keep_names,
    )
    show([f"Wrote {out}.", *read_card(out).last_run_in_words()])


@app.command(epilog=examples("inspect federated.safetensors"))
def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    signer: Annotated[str | None, typer.Option(metavar="FINGERPRINT", help="Fail unless it signed the file.")] = None,
    as_json: Json = False,
) -> None:
    """Show a model's origin, privacy and signature."""
    from pleura_shared.model.card import read_card
    from pleura_shared.model.signature import read_signer

    card, found = read_card(file), read_signer(file)
    if signer is not None and signer.strip().lower() != found:
        raise PleuraError(f"{file} is signed by {found or 'nobody'}, not by {signer}. Do not trust it.")
    derived = {"signer": found, "default_structures": card.default_structures, "unmeasured": card.unmeasured()}
    show_json(card.model_dump(mode="json") | derived) if as_json else show(card.in_words(found))


@app.command(epilog=examples("pretrain --out starting.safetensors"))
def pretrain(
    out: ModelOut,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: 11000, or 6000 with --screening.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="Starting weights to go on from.")] = None,
    screening: Annotated[bool, typer.Option("--screening", help="Train the screening network instead.")] = False,
) -> None:
    """Train starting weights on phantoms. Run it again to resume."""
    from pleura_coordinator.pretraining import pretrain as segmenter
    from pleura_coordinator.pretraining import screening as screener

    if screening and model:
        raise PleuraError("The screening network starts from random weights, so it takes no --model.")
    reuse_freed_memory()
    if screening:
        screener.pretrain_screening(out, steps or screener.STEPS, seed)
    else:
        segmenter.pretrain(out, steps or segmenter.STEPS, seed, model)
    show([f"Wrote {out}."])


@app.command(epilog=examples("export --model local.safetensors --out local.onnx"))
def export(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    model: ModelIn = None,
    structures: Structures = None,
) -> None:
    """Write a model as ONNX, for your own pipeline."""
    from pleura_node.export import export

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter remarks on its own internals
        drawn = export(out, model, structures)
    show([f"Wrote {out}. Its channels are: {', '.join(drawn)}."])


@app.command(epilog=examples("audit --epsilon 1"))
def audit(
    epsilon: Epsilon = 1.0,
    trials: Annotated[int, typer.Option(min=20, max=100_000, help="Half of them have the canary.")] = 200,
    as_json: Json = False,
) -> None:
    """Test the privacy claim.

    It attacks the real training step, gains and census, and compares what leaks with the claimed ε.
    """
    from pleura_node.privacy.audit import audit

    result = audit(epsilon, trials)
    show_json(result.model_dump()) if as_json else show(result.in_words())
    if not result.passed:
        raise PleuraError("The audit found more leakage than is claimed. Do not join a federation with this install.")
