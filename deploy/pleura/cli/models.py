"""The commands that make and use models."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from pleura.cli.options import (
    Epsilon,
    Films,
    FolderOut,
    Json,
    ModelIn,
    ModelOut,
    Networks,
    OneFilm,
    PresetName,
    Prompts,
    Rounds,
    Translator,
    group,
    show,
    show_json,
)
from pleura_shared import __version__
from pleura_shared.errors import PleuraError
from pleura_shared.wire import ROUNDS

app = group(
    "Hospitals train a chest X-ray segmenter together, privately. Others adapt it and segment their DICOM. "
    "Start with `pleura demo`. Research software, not a medical device."
)


def _print_version(asked: bool) -> None:
    if asked:
        show([f"pleura {__version__}"])
        raise typer.Exit


@app.callback()
def _options(version: Annotated[bool, typer.Option("--version", callback=_print_version)] = False) -> None:
    pass


@app.command()
def demo(out: Annotated[Path, typer.Option(metavar="DIR")] = Path("pleura-demo")) -> None:
    """Run the whole job on drawn phantoms, in about two minutes."""
    from pleura.demo import demo

    show(demo(out))


@app.command()
def segment(
    folder: Films,
    out: FolderOut,
    model: ModelIn = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Do one part of the folder, as one job of N.")] = "1/1",
    networks: Networks = None,
) -> None:
    """Write masks, DICOM SEG and SR, a table and a report for a folder of films."""
    from pleura_node.results.segment import segment_folder
    from pleura_node.results.table import tally

    rows = segment_folder(folder, out, model, shard)
    show([f"{tally(rows)}. The report is {out / 'report.html'}"])


@app.command()
def listen(
    out: FolderOut,
    allow: Annotated[list[str], typer.Option(metavar="TITLE[@HOST]", help="A caller to accept. May be repeated.")],
    send_to: Annotated[str, typer.Option(metavar="TITLE@HOST:PORT", help="Where each SEG and SR goes.")],
    model: ModelIn = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 11112,
    bind: Annotated[str, typer.Option(metavar="ADDRESS", help="The interface to listen on.")] = "127.0.0.1",
    title: Annotated[str, typer.Option(help="This listener's own AE title.")] = "PLEURA",
    networks: Networks = None,
) -> None:
    """Receive films from a PACS, and send back SEG and SR, until stopped."""
    from pleura_node.pacs.listen import listen

    with suppress(KeyboardInterrupt):
        listen(out, allow, send_to, model, port=port, bind=bind, title=title)


@app.command()
def adapt(
    out: ModelOut,
    labelled: Annotated[Path | None, typer.Argument(metavar="LABELLED", help="A few films with masks.")] = None,
    model: ModelIn = None,
    unlabelled: Annotated[Path | None, typer.Option(metavar="FOLDER", help="More of this site's films.")] = None,
    prompt: Prompts = None,
    preset: PresetName = None,
    crf: Annotated[bool, typer.Option("--crf", help="Refine TVGTANet's masks with a dense CRF.")] = False,
    networks: Networks = None,
) -> None:
    """Fit a model to this hospital from a few labelled films, or from none."""
    from pleura_node.adaptation.adapt import adapt
    from pleura_node.adaptation.presets import PRESETS

    chosen = PRESETS[preset or "default"]
    decisions = adapt(labelled, out, model, unlabelled, prompts=_by_structure(prompt), preset=chosen, crf=crf)
    show([*decisions, f"Wrote {out}. It holds patient-derived data: keep it at this hospital."])


@app.command()
def evaluate(
    labelled: Annotated[list[Path], typer.Argument(metavar="LABELLED", help="Several are pooled, in episodes.")],
    model: ModelIn = None,
    as_json: Json = False,
    episodes: Annotated[
        int | None, typer.Option(min=1, max=20_000, help="Score TVGTANet alone, by its paper's protocol.")
    ] = None,
    shots: Annotated[int, typer.Option(help="Labelled images in each episode.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Draws the episodes.")] = 0,
    preset: PresetName = None,
    prompt: Prompts = None,
    networks: Networks = None,
) -> None:
    """Score a model against a labelled folder."""
    if episodes or preset == "paper":
        from pleura_node.adaptation.episodes import episodes_in_words, run_episodes

        if model or preset == "default":
            raise PleuraError("Episodes run TVGTANet alone, as --preset paper does, so they take no model.")
        scores = run_episodes(labelled, episodes or 100, shots, seed, _by_structure(prompt))
        show_json(scores) if as_json else show(episodes_in_words(scores))
    elif len(labelled) > 1:
        raise PleuraError("Give one labelled folder, or --episodes N to pool several.")
    else:
        from pleura_node.evaluation import evaluate, scores_in_words

        scores = evaluate(labelled[0], model)
        show_json(scores) if as_json else show(scores_in_words(scores))


def _by_structure(prompts: list[str] | None) -> dict[str, str]:
    if any("=" not in pair for pair in prompts or ()):
        raise PleuraError("--prompt takes a structure and its words, such as 'heart=cardiac silhouette'.")
    return dict(pair.split("=", 1) for pair in prompts or ())


@app.command()
def download(out: FolderOut) -> None:
    """Save CLIP and ResNet-50 to a folder, for --networks at a hospital without internet."""
    from pleura_node.adaptation.downloads import download

    download(out)
    show([f"Saved both networks in {out}."])


@app.command()
def translate(
    folder: Films,
    out: FolderOut,
    model: Annotated[Path, typer.Option(metavar="FILE", help="A federated model.")],
    to: Annotated[str, typer.Option(metavar="SITE", help="One of the sites that trained it.")],
) -> None:
    """Redraw films in another site's look, as PNG."""
    from pleura_node.translation import translate_folder

    show([f"Wrote {translate_folder(folder, out, model, to)} films to {out}."])


@app.command()
def simulate(
    folders: Annotated[list[Path], typer.Argument(metavar="LABELLED...", help="Folder names are site names.")],
    out: ModelOut,
    epsilon: Epsilon = 1.0,
    rounds: Rounds = ROUNDS,
    model: ModelIn = None,
    translator: Translator = True,
    schedule: Annotated[bool, typer.Option(help="Hold each reply until its slot ends, as a real site does.")] = False,
    one_film_per_patient: OneFilm = False,
) -> None:
    """Run a real federation on this machine, with temporary ledgers."""
    from pleura.simulation import simulate
    from pleura_shared.card import read_card

    simulate(
        folders,
        out,
        epsilon=epsilon,
        rounds=rounds,
        start=model,
        translator=translator,
        schedule=schedule,
        one_film_per_patient=one_film_per_patient,
    )
    show([f"Wrote {out}.", *read_card(out).privacy_statement()])


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    signer: Annotated[str | None, typer.Option(metavar="FINGERPRINT", help="Fail unless it signed the file.")] = None,
    as_json: Json = False,
) -> None:
    """Show a model's origin and the privacy that each site spent on it, and check its signature."""
    from pleura_shared.card import read_card
    from pleura_shared.signature import read_signer

    card, found = read_card(file), read_signer(file)
    if signer is not None and signer.strip().lower() != found:
        raise PleuraError(f"{file} is signed by {found or 'nobody'}, not by {signer}. Do not trust it.")
    show_json(card.model_dump(mode="json") | {"signer": found}) if as_json else show(card.in_words(found))


@app.command()
def pretrain(
    out: ModelOut,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: as for the bundled weights.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Rebuild the starting weights from phantoms. Run it again to resume."""
    from pleura_coordinator.pretrain import STEPS, pretrain

    pretrain(out, steps or STEPS, seed)
    show([f"Wrote {out}."])


@app.command()
def audit(
    epsilon: Epsilon = 1.0,
    trials: Annotated[int, typer.Option(min=20, max=100_000, help="Half of them have the canary.")] = 200,
    as_json: Json = False,
) -> None:
    """Attack the real training step on phantoms, and compare what leaks with the claimed ε."""
    from pleura_node.privacy.audit import audit

    finding = audit(epsilon, trials)
    show_json(finding.model_dump()) if as_json else show(finding.in_words())
    if not finding.passed:
        raise PleuraError("The audit found more leakage than is claimed. Do not join a federation with this install.")
