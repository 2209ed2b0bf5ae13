"""`pleura node join`: read the site's films, enrol if need be, and answer the coordinator until stopped."""

from functools import partial
from pathlib import Path

import torch

from pleura_node.datasets.cohort import load_cohort
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.federation.boundary import Boundary
from pleura_node.federation.enrolment import enrol
from pleura_node.federation.flower import Link
from pleura_node.federation.home import Membership, NodeHome
from pleura_node.privacy.events import DEFAULT_BUDGET, DEFAULT_CAP, Enrolled, Limits
from pleura_node.privacy.ledger import Ledger
from pleura_node.privacy.reply_timing import Schedule
from pleura_shared.errors import PleuraError
from pleura_shared.files import private_folder
from pleura_shared.identity import Invite, digest
from pleura_shared.locks import exclusively
from pleura_shared.progress import say
from pleura_shared.records import check_name, fold
from pleura_shared.structures import KNOWN


def join(
    home: Path,
    site: str,
    data: Path,
    *,
    token: str | None = None,
    budget: float | None = None,
    cap: float | None = None,
    structures: list[str] | None = None,
    one_film_per_patient: bool = False,
    in_a_hurry: bool = False,
) -> None:
    """`budget`, `cap` and `structures` are stored at the first join. Later joins can lower a limit, never raise it.

    A simulation is `in_a_hurry`: replies do not wait for their slots. That is ignored unless it is all on loopback.
    """
    node = NodeHome(home)
    invite = _unused_invite(node, check_name(site, "site"), token)
    limits = Limits(budget=DEFAULT_BUDGET if budget is None else budget, cap=DEFAULT_CAP if cap is None else cap)
    folder = LabelledFolder(data)
    declared = tuple(sorted({check_name(fold(name), "structure") for name in structures or folder.structures}))
    with exclusively(private_folder(home) / "node.lock", f"Another node is already running from {home}."):
        if node.has_joined:
            keep_policy(node.ledger(), site, declared, budget, cap)
        elif missing := set(declared) - {*folder.structures, *KNOWN}:
            raise PleuraError(f"{data} has no masks for {', '.join(sorted(missing))}. Check --structures.")
        else:
            say(f"This site will tell the coordinator that it labels: {', '.join(declared) or 'nothing'}.")

        # Before the first contact, so that the coordinator cannot time how long the films take to read.
        cohort = load_cohort(folder, home / "cache", one_film_per_patient=one_film_per_patient)
        say("\n".join([cohort.summary(), *cohort.warnings]))
        if cohort.errors:
            raise PleuraError("\n".join(cohort.errors))

        if invite:
            enrol(node, invite)
            ledger = node.ledger() if node.has_joined else Ledger.create(node.ledger_file, site, declared, limits)
            with ledger.transaction() as book:
                book.add(Enrolled(coordinator=invite.coordinator.url))
            Membership(coordinator=invite.coordinator, invite_sha256=digest(invite.secret)).store(node.membership_file)

        ledger, membership = node.ledger(), node.membership()
        assert membership
        torch.set_num_threads(1)  # patients run side by side instead, which is faster for so small a network
        schedule = None if in_a_hurry and membership.coordinator.host == "127.0.0.1" else Schedule()
        boundary = Boundary(node, ledger, cohort.patients(), schedule)
        with ledger.sole_spender():
            Link(node, membership.coordinator, boundary.answer).serve(should_stop=partial(_has_left, ledger))
        say("This site has left the federation.")


def _unused_invite(node: NodeHome, site: str, token: str | None) -> Invite | None:
    membership = node.membership()
    if token is None:
        if membership is None:
            raise PleuraError("The first join needs --invite, with the token from `pleura coordinator invite`.")
        return None
    invite = Invite.from_token(token)
    if invite.site != site:
        raise PleuraError(f"This invite is for the site {invite.site!r}, not {site!r}.")
    return None if membership and membership.invite_sha256 == digest(invite.secret) else invite


def keep_policy(ledger: Ledger, site: str, declared: tuple[str, ...], budget: float | None, cap: float | None) -> None:
    ledger.verify()
    with ledger.transaction() as book:
        opened, stored = book.account.opened, book.account.limits
        if opened.site != site:
            raise PleuraError(f"This home belongs to the site {opened.site!r}. Another site needs its own --home.")
        if book.account.state == "left":
            raise PleuraError("This site has left the federation. To come back, run `pleura node resume` first.")
        if declared != opened.structures:
            say(f"This site keeps the structures that it first declared: {', '.join(opened.structures) or 'none'}.")
        asked = Limits(budget=stored.budget if budget is None else budget, cap=stored.cap if cap is None else cap)
        lowered = Limits(budget=min(asked.budget, stored.budget), cap=min(asked.cap, stored.cap))
        if lowered != stored:
            book.add(lowered)
        if lowered != asked:
            say(
                f"The budget stays at ε = {lowered.budget:g}, and the cap at {lowered.cap:g}: see `pleura node budget`."
            )


def _has_left(ledger: Ledger) -> bool:
    with ledger.transaction() as book:
        return book.account.state == "left"
