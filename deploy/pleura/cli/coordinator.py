"""`pleura coordinator ...`"""

import re
import shlex
import sys
from contextlib import suppress
from typing import Annotated

import typer
from platformdirs import user_data_path

from pleura.cli.options import (
    Epsilon,
    Home,
    Json,
    ModelIn,
    ModelOut,
    Rounds,
    Translator,
    examples,
    group,
    show,
    show_json,
)
from pleura.process import reuse_freed_memory
from pleura_shared.errors import PleuraError

app = group(
    "Run a federation. The coordinator never sees a film.",
    "coordinator serve --host federation.example.org",
    "coordinator invite north",
    "coordinator run --out federated.safetensors",
)
HOME = user_data_path("pleura") / "coordinator"
Site = Annotated[str, typer.Argument(metavar="SITE")]


@app.command(epilog=examples("coordinator serve --host federation.example.org"))
def serve(
    host: Annotated[str | None, typer.Option(metavar="NAME", help="The name or address that sites dial.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: the last one used, or 9443.")] = None,
    bind: Annotated[str | None, typer.Option(help="The interface. Default: all, unless the host is loopback.")] = None,
    page_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Of the status page, on loopback. Default: a free one.")
    ] = None,
    home: Home = HOME,
) -> None:
    """Listen for sites until stopped. The first start makes the keys."""
    from pleura_coordinator.serve import serve

    reuse_freed_memory()
    with suppress(KeyboardInterrupt):
        serve(home, host, port, bind, page_port)


@app.command(epilog=examples("coordinator invite north"))
def invite(site: Site, home: Home = HOME) -> None:
    """Print a token that lets one site enrol, once."""
    from pleura_coordinator.admin.sites import invite

    show([invite(home, site)])
    if sys.stdout.isatty():
        show(["", "Send that token privately. It works once, within seven days:"])
        show([f"  pleura node join --site {shlex.quote(site)} --data FOLDER --invite TOKEN"])


@app.command(epilog=examples("coordinator plan --patients 250,400,1200 --epsilon 1"))
def plan(
    patients: Annotated[str, typer.Option(metavar="N,N,...", help="Each site's rough number of patients.")],
    epsilon: Epsilon = 1.0,
    rounds: Rounds = None,
) -> None:
    """Say what a run would do, how long it would take, and what such runs have gained. Nothing is spent."""
    from pleura_coordinator.admin.planning import choose_settings

    show(choose_settings(_sizes(patients), epsilon, rounds).in_words())


def _sizes(patients: str) -> list[int]:
    counts = re.split(r"\s*[,;\s]\s*", patients.strip(" ,;"))
    if not all(re.fullmatch(r"[1-9][0-9]{0,7}", count) for count in counts):
        raise PleuraError("--patients takes a whole number for each site, with no thousands mark, as in 250,400,1200.")
    return [int(count) for count in counts]


@app.command(epilog=examples("coordinator run --out federated.safetensors --epsilon 1 --min-sites 3"))
def run(
    out: ModelOut,
    rounds: Rounds = None,
    epsilon: Epsilon = 1.0,
    min_sites: Annotated[int, typer.Option(min=1, help="How many sites each round needs.")] = 2,
    model: ModelIn = None,
    translator: Translator = True,
    secure_aggregation: Annotated[bool, typer.Option(help="Show only the sum, if three or more accept.")] = True,
    patients: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="The sites' rough sizes. Default: their noised counts.")
    ] = None,
    anyway: Annotated[bool, typer.Option("--anyway", help="Train even if it can teach next to nothing.")] = False,
    home: Home = HOME,
) -> None:
    """Train a model with the sites that accept the plan."""
    from pleura_coordinator.admin.launch import launch
    from pleura_shared.model.card import read_card

    launch(
        home,
        out,
        rounds=rounds,
        epsilon=epsilon,
        min_sites=min_sites,
        start=model,
        translator=translator,
        secure_aggregation=secure_aggregation,
        patients=_sizes(patients) if patients else (),
        anyway=anyway,
    )
    check = f"pleura evaluate LABELLED --model {out} --baseline {model or 'bundled'}"
    show([f"Wrote {out}.", *read_card(out).last_run_in_words(), f"Another hospital can measure its own gain: {check}"])


@app.command(epilog=examples("coordinator status --json"))
def status(as_json: Json = False, home: Home = HOME) -> None:
    """Show the sites, the latest run and the privacy spent. Fails if the coordinator is not serving."""
    from pleura_coordinator.admin.status import status, status_in_words

    figures = status(home)
    show_json(figures) if as_json else show(status_in_words(figures))


@app.command(epilog=examples("coordinator cancel"))
def cancel(home: Home = HOME) -> None:
    """End the run in progress. Sites that have begun to train get no budget back."""
    from pleura_coordinator.admin.sites import cancel

    cancel(home)


@app.command(epilog=examples("coordinator revoke north"))
def revoke(site: Site, home: Home = HOME) -> None:
    """Shut a site out, at once."""
    from pleura_coordinator.admin.sites import revoke

    revoke(home, site)
    show([f"Revoked {site}."])
