"""A site's films as `node check` and `join` read them, and what the site declares that it labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pleura_node.datasets.agreement import agreements
from pleura_node.datasets.cohort import Cohort, load_cohort
from pleura_node.datasets.folder import LabelledFolder
from pleura_shared.structures import DEFAULT


@dataclass(frozen=True)
class SiteFilms:
    """Only `declared` may leave the site. It is the operator's word, so no patient's files can change it."""

    declared: tuple[str, ...]
    cohort: Cohort
    labelled: set[str]  # the structures for which some film has a label
    report: list[str]
    errors: list[str]  # the site must not join while there are any


def read_site(
    data: Path,
    cache: Path,
    structures: Sequence[str] | None = None,
    *,
    one_film_per_patient: bool = False,
    keep_names: bool = False,
) -> SiteFilms:
    """Without `structures`, the mask folders' names count.

    A folder with `images/` and no mask folder may have SEGs, so it declares the defaults. A bare export has none.
    """
    folder = LabelledFolder(data, structures, may_be_bare=True)
    declared = folder.structures
    if structures is None and not declared and not folder.is_bare:
        declared = tuple(sorted(DEFAULT))
    cohort = load_cohort(folder, cache, one_film_per_patient=one_film_per_patient)
    labelled = {name for films in cohort.films.values() for film in films for name in film.structures}

    report = [cohort.summary(), *cohort.warnings, f"The site declares that it labels: {_listed(declared)}."]
    if unlabelled := set(declared) - labelled:
        report.append(f"No film has a label for: {_listed(sorted(unlabelled))}. --structures sets what is declared.")
    if undeclared := labelled - set(declared):
        report.append(f"These labels are not used, as they are not declared: {_listed(sorted(undeclared))}.")
    if not labelled & set(declared):
        report.append("Its films help all the same: the run's starting model is their teacher.")
    fits = agreements(cohort, declared)
    report += [one.in_words() for one in fits]
    errors = [*cohort.errors, *(one.cure() for one in fits if one.is_misnamed and not keep_names)]
    if declared and not labelled and (folder.orphans or folder.labelled_structures):
        errors.append(
            f"None of the labels in {data} could be matched to a film and read. The mask of images/a.dcm is "
            f"{declared[0]}/a.png, and a SEG must refer to its film's SOPInstanceUID."
        )
    return SiteFilms(declared, cohort, labelled, report, errors)


def _listed(structures: Sequence[str]) -> str:
    return ", ".join(structures) or "nothing"
