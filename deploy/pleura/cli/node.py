"""`pleura node ...`"""

import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from platformdirs import user_data_path

from pleura.cli.options import Home, Json, KeepNames, Labelled, OneFilm, examples, group, show, show_json
from pleura.lifeline import skips_reply_timing
from pleura.process import reuse_freed_memory
from pleura_shared.errors import PleuraError

app = group(
    "Take part in a federation as a hospital.",
    "node check /data/chests",
    "node join --site north --data /data/chests --invite TOKEN",
)
HOME = user_data_path("pleura") / "node"
Budget = Annotated[float | None, typer.Option("--budget", metavar="EPSILON", help="The site's lifetime ε; at first 4.")]
Cap = Annotated[float | None, typer.Option(metavar="EPSILON", help="The most that one run may cost; at first 2.")]
Structures = Annotated[
    str | None, typer.Option(metavar="A,B", help="What the site labels, or 'none'. Default: the mask folders' names.")
]


def _names(structures: str | None) -> list[str] | None:
    if not structures:
        return None
    return [] if structures == "none" else structures.strip(", ").split(",")


@app.command(epilog=examples("node join --site north --data /data/chests --invite TOKEN"))
def join(
    site: Annotated[str, typer.Option(metavar="NAME", help="The name that the invite was made for.")],
    data: Annotated[Path, typer.Option(metavar="LABELLED", help="The site's labelled folder, or a bare export.")],
    invite: Annotated[
        str | None, typer.Option(metavar="TOKEN", envvar="PLEURA_INVITE", help="Needed the first time only.")
    ] = None,
    budget: Budget = None,
    cap: Cap = None,
    structures: Structures = None,
    one_film_per_patient: OneFilm = False,
    keep_names: KeepNames = False,
    require_secure_aggregation: Annotated[
        bool, typer.Option("--require-secure-aggregation", help="Refuse a run without it.")
    ] = False,
    require_approval: Annotated[
        bool, typer.Option("--require-approval", help="Hold each plan until `node approve`.")
    ] = False,
    home: Home = HOME,
) -> None:
    """Connect to the coordinator and train when asked, until stopped."""
    from pleura_node.federation.join import join
    from pleura_node.privacy.events import Required

    reuse_freed_memory()
    with suppress(KeyboardInterrupt):
        join(
            home,
            site,
            data,
            token=invite,
            budget=budget,
            cap=cap,
            structures=_names(structures),
            one_film_per_patient=one_film_per_patient,
            keep_names=keep_names,
            required=Required(secure_aggregation=require_secure_aggregation, approval=require_approval),
            skip_reply_timing=skips_reply_timing(),
        )


@app.command(epilog=examples("node check /data/chests"))
def check(
    labelled: Labelled,
    structures: Structures = None,
    one_film_per_patient: OneFilm = False,
    keep_names: KeepNames = False,
    home: Home = HOME,
) -> None:
    """Say what would be trained on, and what is wrong. Nothing is sent or kept."""
    from pleura_node.federation.site_films import read_site

    with TemporaryDirectory(prefix="pleura-", dir=home if home.is_dir() else None) as cache:
        films = read_site(
            labelled, Path(cache), _names(structures), one_film_per_patient=one_film_per_patient, keep_names=keep_names
        )
    show(films.report)
    if films.errors:
        raise PleuraError("\n".join(films.errors))


@app.command(epilog=examples("node status", "node status --statement statement.html"))
def status(
    as_json: Json = False,
    home: Home = HOME,
    statement: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write one page for an ethics board.")
    ] = None,
) -> None:
    """Show what each run spent and gained, and what is left of the budget."""
    from pleura_node.federation.admin import status, status_in_words

    if statement:
        from pleura_node.federation.statement import write_statement

        write_statement(home, statement)
        typer.echo(f"Wrote {statement}.", err=True)
    figures = status(home)
    show_json(figures) if as_json else show(status_in_words(figures))


@app.command(epilog=examples("node log --json"))
def log(as_json: Json = False, home: Home = HOME) -> None:
    """List all that has left the site, and each decision of its operator."""
    from pleura_node.federation.admin import verified_log
    from pleura_node.federation.log_words import event_in_words

    tx = verified_log(home)
    if as_json:
        chain = zip(tx.entries, tx.hashes, strict=True)
        show_json([entry.model_dump(mode="json") | {"hash": chained} for entry, chained in chain])
    else:
        show(f"{entry.time:%Y-%m-%d %H:%M:%S} UTC  {event_in_words(entry.what)}" for entry in tx.entries)


@app.command(epilog=examples("node verify"))
def verify(home: Home = HOME) -> None:
    """Check the log's hash chain, and the stored copy of every update."""
    from pleura_node.federation.admin import verified_log

    tx = verified_log(home)
    show([f"All {len(tx.entries)} entries are intact. The last hash is {tx.hashes[-1]}."])


@app.command(epilog=examples("node budget --budget 6 --cap 1"))
def budget(budget: Budget = None, cap: Cap = None, home: Home = HOME) -> None:
    """Raise or lower the site's limits. The change is logged."""
    from pleura_node.federation.admin import set_limits

    if budget is not None or cap is not None:
        set_limits(home, budget, cap)
    status(False, home)


@app.command(epilog=examples("node require --secure-aggregation --approval"))
def require(
    secure_aggregation: Annotated[bool | None, typer.Option(help="Refuse a run without it.")] = None,
    approval: Annotated[bool | None, typer.Option(help="Hold each plan until `node approve`.")] = None,
    home: Home = HOME,
) -> None:
    """Set the site's conditions for a new run. The change is logged."""
    from pleura_node.federation.admin import require

    require(home, secure_aggregation=secure_aggregation, approval=approval)
    status(False, home)


@app.command(epilog=examples("node approve 3f9c1e7a5b2d4c60"))
def approve(
    run: Annotated[str, typer.Argument(metavar="RUN", help="`node status` names it.")], home: Home = HOME
) -> None:
    """Show a plan's cost and peers, and approve it. At a terminal it asks first."""
    from pleura_node.federation.admin import approve, plan_in_words

    run = run.strip().lower()
    show(plan_in_words(home, run))
    if sys.stdin.isatty() and not typer.confirm("Approve it?"):
        raise PleuraError("It is not approved.")
    approve(home, run)
    show(["Approved."])


@app.command(epilog=examples("node declare lungs,heart"))
def declare(structures: Annotated[str, typer.Argument(metavar="A,B", help="Or 'none'.")], home: Home = HOME) -> None:
    """Change what the site says that it labels, from the next run on. The node must be stopped."""
    from pleura_node.federation.admin import declare

    declare(home, _names(structures) or [])
    show(["Declared. Start the node again, and it reads those labels."])


@app.command(epilog=examples("node pause"))
def pause(home: Home = HOME) -> None:
    """Refuse all training from now on, the round in progress included."""
    from pleura_node.federation.admin import switch

    switch(home, "paused")
    show(["Paused."])


@app.command(epilog=examples("node leave"))
def leave(home: Home = HOME) -> None:
    """Refuse all training and stop the node. The ledger is kept."""
    from pleura_node.federation.admin import switch

    switch(home, "left")
    show(["This site has left."])


@app.command(epilog=examples("node resume"))
def resume(home: Home = HOME) -> None:
    """Undo a pause or a leave."""
    from pleura_node.federation.admin import switch

    switch(home, "active")
    show(["Resumed."])


@app.command(epilog=examples("node recover --spent 2"))
def recover(
    spent: Annotated[float, typer.Option(metavar="EPSILON", help="All that the site has ever spent.")],
    home: Home = HOME,
) -> None:
    """Vouch for a home that was moved or restored to this machine."""
    from pleura_node.federation.admin import recover

    recover(home, spent)
    status(False, home)
