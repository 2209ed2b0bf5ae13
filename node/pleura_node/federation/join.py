"""`pleura node join`: read the site's films, enrol if need be, and answer the coordinator until stopped."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from pleura_node.datasets.names import structure_name
from pleura_node.federation.admin import require
from pleura_node.federation.boundary import Boundary
from pleura_node.federation.enrolment import enrol
from pleura_node.federation.flower import Link
from pleura_node.federation.home import Membership, NodeHome
from pleura_node.federation.site_films import SiteFilms, read_site
from pleura_node.privacy.events import Enrolled, Limits, Required
from pleura_node.privacy.ledger import Ledger
from pleura_node.privacy.reply_timing import Schedule, restart_slot
from pleura_shared.errors import PleuraError
from pleura_shared.files import private_folder
from pleura_shared.identity import Address, Invite, digest
from pleura_shared.locks import exclusively
from pleura_shared.progress import say
from pleura_shared.records import check_name
from pleura_shared.structures import KNOWN


def join(
    home: Path,
    site: str,
    data: Path,
    *,
    token: str | None = None,
    budget: float | None = None,
    cap: float | None = None,
    structures: Sequence[str] | None = None,
    one_film_per_patient: bool = False,
    keep_names: bool = False,
    required: Required | None = None,
    skip_reply_timing: bool = False,
) -> None:
    """`budget`, `cap` and `structures` are stored at the first join. Later joins can lower a limit, never raise it,
    and can add to what is `required`.

    `skip_reply_timing` is for a simulation, and is ignored unless the coordinator is on loopback.
    """
    node = NodeHome(home)
    invite, coordinator = _coordinator_to_join(node, check_name(site, "site"), token)
    first_limits = Limits().changed(budget, cap)
    is_timed = not (skip_reply_timing and coordinator.host == "127.0.0.1")
    private_folder(home)
    with exclusively(node.running_lock, f"Another node is already running from {home}."):
        if node.has_joined:
            structures = keep_policy(node.ledger(), site, structures, budget, cap)

        # Before any contact, so that the coordinator cannot time how long the films take to read.
        with restart_slot() if is_timed and node.has_joined else nullcontext():
            films = read_site(
                data,
                node.cache,
                structures,
                one_film_per_patient=one_film_per_patient,
                keep_names=keep_names or node.has_joined,
            )
            say("\n".join(films.report))
            if films.errors:
                raise PleuraError("\n".join(films.errors))
        if structures and not node.has_joined:
            _check_spelling(films, data)
        node.mark_cache_whole()

        if invite:
            _enrol(node, invite, films.declared, first_limits)
        if required:  # a join adds conditions, and never lifts one
            require(home, secure_aggregation=required.secure_aggregation or None, approval=required.approval or None)
        ledger = node.ledger()
        torch.set_num_threads(1)  # patients run side by side instead, which is faster for so small a network
        schedule = Schedule() if is_timed else None
        boundary = Boundary(node, ledger, films.cohort.patients(), schedule, node.check_cache)
        with ledger.sole_spender():
            Link(node, coordinator, boundary.answer).serve(should_stop=partial(_has_left, ledger))
        say("This site has left the federation.")


def _coordinator_to_join(node: NodeHome, site: str, token: str | None) -> tuple[Invite | None, Address]:
    """The invite, unless this home has used it already, and the address to dial."""
    membership = node.membership()
    if token is None:
        if membership is None:
            raise PleuraError("The first join needs --invite, with the token from `pleura coordinator invite`.")
        return None, membership.coordinator
    invite = Invite.from_token(token)
    if invite.site != site:
        raise PleuraError(f"This invite is for the site {invite.site!r}, not {site!r}.")
    if membership and membership.invite_sha256 == digest(invite.secret):
        return None, membership.coordinator
    return invite, invite.coordinator


def keep_policy(
    ledger: Ledger, site: str, structures: Sequence[str] | None, budget: float | None, cap: float | None
) -> tuple[str, ...]:
    """Lowers the limits if asked to, and returns the structures that the site has declared."""
    ledger.verify()
    with ledger.transaction() as tx:
        opened, stored, declared = tx.account.opened, tx.account.limits, tx.account.structures
        if opened.site != site:
            raise PleuraError(f"This home belongs to the site {opened.site!r}. Another site needs its own --home.")
        if tx.account.state == "left":
            raise PleuraError("This site has left the federation. To come back, run `pleura node resume` first.")
        if structures is not None and set(map(structure_name, structures)) != set(declared):
            say(f"This site still declares: {', '.join(declared) or 'none'}. See `pleura node declare`.")
        asked = stored.changed(budget, cap)
        lowered = Limits(budget=min(asked.budget, stored.budget), cap=min(asked.cap, stored.cap))
        if lowered != stored:
            tx.add(lowered)
        if lowered != asked:
            say(
                f"The budget stays at ε = {lowered.budget:g}, and the cap at {lowered.cap:g}: see `pleura node budget`."
            )
    return declared


def _check_spelling(films: SiteFilms, data: Path) -> None:
    if unknown := set(films.declared) - films.labelled - set(KNOWN):
        raise PleuraError(f"{data} has no masks for {', '.join(sorted(unknown))}. Check --structures.")


def _enrol(node: NodeHome, invite: Invite, declared: tuple[str, ...], limits: Limits) -> None:
    enrol(node, invite)
    if not node.has_joined:
        Ledger.create(node.ledger_file, invite.site, declared, limits)
    with node.ledger().transaction() as tx:
        tx.add(Enrolled(coordinator=invite.coordinator.url))
        limits = tx.account.limits
    Membership(coordinator=invite.coordinator, invite_sha256=digest(invite.secret)).store(node.membership_file)
    say(
        f"Enrolled as {invite.site}, with a lifetime budget of ε = {limits.budget:g}, and a cap of {limits.cap:g}. "
        "Leave this running. `pleura node status` shows what is spent."
    )


def _has_left(ledger: Ledger) -> bool:
    with ledger.transaction() as tx:
        return tx.account.state == "left"
