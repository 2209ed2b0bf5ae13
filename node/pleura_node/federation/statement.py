"""A site's account on one page, for an ethics board. It holds nothing that has not left the site or is not policy."""

import math
from collections import Counter
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import jinja2

from pleura_node.federation.admin import status, verified_log
from pleura_node.federation.log_words import conditions_in_words
from pleura_node.privacy.events import Sent
from pleura_shared.files import prepare_output, write_atomically

_MOST_RUNS_LISTED = 10
_WHAT_LEFT = {
    "acceptance": "acceptances of a plan, with the names of the structures that the site labels",
    "refusal": "refusals, each a fixed code",
    "count": "noised counts of patients, before a run",
    "update": "noised updates of the model's weights, with a noised count",
    "masked": "noised updates under secure aggregation, with a noised count",
    "keys": "keys that take a site that dropped out from a sum",
    "seed": "seeds that open a sum of several sites' updates",
    "scores": "noised sums of how much a run gained here",
    "receipt": "receipts for a model",
}


def write_statement(home: Path, out: Path) -> None:
    prepare_output(out)
    tx, figures = verified_log(home), status(home)
    sent: Counter[str] = Counter(entry.what.kind for entry in tx.entries if isinstance(entry.what, Sent))
    template = files(__package__).joinpath("statement.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        figures,
        today=f"{datetime.now(UTC):%Y-%m-%d}",
        most_runs=_MOST_RUNS_LISTED,
        odds=math.exp(min(figures["epsilon_spent"], 700)),
        best_guess=best_guess(figures["epsilon_spent"], figures["delta_spent"]),
        conditions=conditions_in_words(tx.account.required),
        left={words: sent[kind] for kind, words in _WHAT_LEFT.items() if sent[kind]},
        entries=len(tx.entries),
        last_hash=tx.hashes[-1],
    )
    write_atomically(out, page.encode())


def best_guess(epsilon: float, delta: float) -> int:
    """How often in 100 the best attack tells whether a patient took part, at even odds (Kairouz et al., ICML 2015).

    >>> best_guess(0, 0), best_guess(1, 1e-5), best_guess(4, 4e-5)
    (50, 74, 99)
    """
    return math.ceil(100 * (1 - (1 - delta) * math.exp(-epsilon) / (1 + math.exp(-epsilon))))
