"""The commands that apply a model to a hospital's films."""

import logging
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from pleura.cli.options import (
    Films,
    FolderOut,
    Json,
    ModelIn,
    ModelOut,
    Networks,
    PresetName,
    Prompts,
    Structures,
    examples,
    show,
    show_json,
)
from pleura.process import importing, reuse_freed_memory
from pleura_shared.errors import PleuraError

app = typer.Typer()

# These libraries quote header values, such as names. The process is the command's own, so it may silence them.
warnings.filterwarnings("ignore", module="pydicom|highdicom|pynetdicom|PIL|tifffile")
logging.getLogger("tifffile").setLevel(logging.CRITICAL + 1)


def _pem_file(variable: str, meaning: str) -> Any:
    return typer.Option(metavar="FILE", envvar=variable, help=meaning)


@app.command(
    epilog=examples(
        "segment export/ --out results", "segment archive/ --model local.safetensors --out results --shard 2/8"
    )
)
def segment(
    folder: Films,
    out: FolderOut,
    model: ModelIn = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Do one part of the folder, as one job of N.")] = "1/1",
    structures: Structures = None,
    identifiers: Annotated[bool, typer.Option("--identifiers", help="Add the accession number and UIDs.")] = False,
    crops: Annotated[bool, typer.Option("--crops", help="Also write chest crops, for a classifier.")] = False,
    networks: Networks = None,
) -> None:
    """Segment a folder of films.

    It writes masks, DICOM SEG and SR, a table and a report. Run it again to resume.
    """
    with importing():
        from pleura_node.results.segment import segment_folder
        from pleura_node.results.table import Extras, tally

    reuse_freed_memory()
    extras = Extras(identifiers=identifiers, crops=crops)
    rows = segment_folder(folder, out, model, shard, structures, extras, fork=True)
    show([f"{tally(rows)}. The report is {out / 'report.html'}"])


@app.command(epilog=examples("listen --out received --allow PACS --send-to PACS@127.0.0.1:4242"))
def listen(
    out: FolderOut,
    allow: Annotated[list[str], typer.Option(metavar="TITLE[@HOST]", help="A caller to accept. May be repeated.")],
    send_to: Annotated[str, typer.Option(metavar="TITLE@HOST:PORT", help="Where the results go.")],
    model: ModelIn = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 11112,
    bind: Annotated[str, typer.Option(metavar="ADDRESS", help="The interface to listen on.")] = "127.0.0.1",
    title: Annotated[str, typer.Option(help="This listener's own AE title.")] = "PLEURA",
    tls_cert: Annotated[Path | None, _pem_file("PLEURA_TLS_CERT", "Our certificate, for TLS both ways.")] = None,
    tls_key: Annotated[Path | None, _pem_file("PLEURA_TLS_KEY", "Its private key.")] = None,
    tls_ca: Annotated[Path | None, _pem_file("PLEURA_TLS_CA", "The peers' certificates, or their issuer's.")] = None,
    networks: Networks = None,
) -> None:
    """Segment films that a PACS sends, until stopped.

    Each film's SEG, SR and overlay go to --send-to.
    """
    with importing():
        from pleura_node.pacs.listen import listen
        from pleura_node.pacs.tls import Tls

    tls = Tls.load(tls_cert, tls_key, tls_ca)
    with suppress(KeyboardInterrupt):
        listen(out, allow, send_to, model, port=port, bind=bind, title=title, tls=tls)


@app.command(epilog=examples("adapt five/ --model federated.safetensors --out local.safetensors"))
def adapt(
    out: ModelOut,
    labelled: Annotated[Path | None, typer.Argument(metavar="LABELLED", help="A few films with masks.")] = None,
    model: ModelIn = None,
    unlabelled: Annotated[Path | None, typer.Option(metavar="FOLDER", help="More of this site's films.")] = None,
    prompt: Prompts = None,
    preset: PresetName = None,
    crf: Annotated[bool, typer.Option("--crf", help="Refine TVGTANet's masks with a dense CRF.")] = False,
    networks: Networks = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Also show how far each part was trusted.")] = False,
) -> None:
    """Fit a model to this hospital.

    It takes a few labelled films, or none.
    """
    with importing():
        from pleura_node.adaptation.adapt import adapt
        from pleura_node.tvgtanet.presets import PRESETS

    chosen = PRESETS[preset or "default"]
    done = adapt(labelled, out, model, unlabelled, prompts=_by_structure(prompt), preset=chosen, crf=crf)
    wrote = f"Wrote {out}. It holds patient-derived data: keep it at this hospital."
    show([*(done.decisions if verbose else ()), *done.in_words(), wrote])


@app.command(epilog=examples("evaluate labelled/ --model local.safetensors"))
def evaluate(
    labelled: Annotated[list[Path], typer.Argument(metavar="LABELLED", help="Several are pooled, in episodes.")],
    model: ModelIn = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A model to compare with, film by film; or 'bundled'.")
    ] = None,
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
        from pleura_node.evaluation.episodes import episodes_in_words, run_episodes

        if model or baseline or preset == "default":
            raise PleuraError("Episodes run TVGTANet alone, as --preset paper does, so they take no model.")
        scores = run_episodes(labelled, episodes or 100, shots, seed, _by_structure(prompt))
        show_json(scores) if as_json else show(episodes_in_words(scores))
    elif len(labelled) > 1:
        raise PleuraError("Give one labelled folder, or --episodes N to pool several.")
    else:
        from pleura_node.evaluation.evaluate import evaluate, scores_in_words
        from pleura_shared.model.card import STARTING_WEIGHTS

        scores = evaluate(labelled[0], model, STARTING_WEIGHTS if baseline == Path("bundled") else baseline)
        show_json(scores) if as_json else show(scores_in_words(scores))


def _by_structure(prompts: list[str] | None) -> dict[str, str]:
    if any("=" not in pair for pair in prompts or ()):
        raise PleuraError("--prompt takes a structure and its words, such as 'heart=cardiac silhouette'.")
    return dict(pair.split("=", 1) for pair in prompts or ())


@app.command(epilog=examples("translate export/ --model federated.safetensors --to north --out translated"))
def translate(
    folder: Films,
    out: FolderOut,
    model: Annotated[Path, typer.Option(metavar="FILE", help="A federated model.")],
    to: Annotated[str, typer.Option(metavar="SITE", help="One of the sites that trained it.")],
) -> None:
    """Redraw films in another site's style, as PNG."""
    with importing():
        from pleura_node.translation import translate_folder

    show([f"Wrote {translate_folder(folder, out, model, to)} films to {out}."])


@app.command(epilog=examples("download --out networks/"))
def download(out: FolderOut) -> None:
    """Save CLIP and ResNet-50 to a folder.

    Carry it to a hospital without internet, and name it in --networks.
    """
    from pleura_node.tvgtanet.downloads import download

    download(out)
    show([f"Saved both networks in {out}."])
