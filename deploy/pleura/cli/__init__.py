"""The `pleura` command. Each subcommand imports its work when it is called, so that --help is quick."""

import io
import logging
import signal
import sys

from pydantic import ValidationError

from pleura.cli import coordinator, models, node
from pleura.lifeline import hold_lifeline
from pleura_shared.errors import PleuraError, explain

app = models.app
app.add_typer(coordinator.app, name="coordinator")
app.add_typer(node.app, name="node")


def main() -> None:
    hold_lifeline()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has an ε
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped service tidies up
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for package in ("pleura_node", "pleura_coordinator"):
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # Opacus gives the root logger a handler of its own
    for library in ("pydicom", "pynetdicom"):  # they log header values
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
    try:
        app(prog_name="pleura")
    except (PleuraError, OSError) as error:
        sys.exit(f"Error: {error}")
    except ValidationError as error:
        sys.exit(f"Error: {explain(error)}.")
