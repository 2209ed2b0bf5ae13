"""The `pleura` command. Each subcommand imports its work when it is called, so that --help is quick."""

import io
import logging
import signal
import sys
from typing import Annotated

import typer
from pydantic import ValidationError

from pleura.cli import coordinator, films, models, node, review
from pleura.cli.options import group, show
from pleura.lifeline import hold_lifeline
from pleura.process import skip_teardown
from pleura_shared import __version__
from pleura_shared.errors import PleuraError, explain

app = group(
    "Hospitals train a chest X-ray segmenter together, privately. Others adapt it and segment their DICOM. "
    "Research software, not a medical device.",
    "demo",
    "segment export/ --out results",
    "node check /data/chests",
)
app.add_typer(films.app)
app.add_typer(review.app)
app.add_typer(models.app)
app.add_typer(coordinator.app, name="coordinator")
app.add_typer(node.app, name="node")


def _print_version(asked: bool) -> None:
    if asked:
        show([f"pleura {__version__}"])
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def _hang_up(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # the shell passes the terminal's on, which must not cut the tidying short
    raise KeyboardInterrupt


def _tidy_up_when_stopped() -> None:
    """Temporary folders hold decoded films, so a stopped service or a closed terminal must unwind as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _hang_up)


def main() -> None:
    hold_lifeline()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has an ε
    _tidy_up_when_stopped()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for package in ("pleura_node", "pleura_coordinator"):
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # a library may give the root logger a handler of its own
    for library in ("pydicom", "pynetdicom"):  # they log header values
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
    try:
        app(prog_name="pleura")
    except SystemExit as end:
        if not end.code:
            skip_teardown()
        raise
    except (PleuraError, OSError) as error:
        sys.exit(f"Error: {error}")
    except ValidationError as error:
        sys.exit(f"Error: {explain(error)}.")
