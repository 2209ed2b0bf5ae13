"""The command that opens results in a browser."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from pleura.cli.options import examples, show
from pleura.process import importing

app = typer.Typer()


@app.command(epilog=examples("review results --labels five"))
def review(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="A folder from `pleura segment`.")],
    labels: Annotated[Path, typer.Option(metavar="FOLDER", help="The labelled folder to write, or to add to.")],
    films: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where the films are, if they have moved.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 is any that is free.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
) -> None:
    """Read and correct results in a browser.

    What you correct or accept becomes a label, for `adapt`, `evaluate` and `node join`.
    """
    with importing():
        from pleura_node.review.serve import serve_review

    def announce(address: str) -> None:
        show([f"Review at {address}", "Keep that address to yourself. Ctrl-C stops, and loses nothing."])

    with suppress(KeyboardInterrupt):
        serve_review(results, labels, films, port, announce, browser=browser)
    show([f"Your labels are in {labels}. To adapt a model to them: pleura adapt {labels} --out local.safetensors"])
