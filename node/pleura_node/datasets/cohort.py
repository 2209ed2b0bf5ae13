"""A site's patients: who they are, which films are theirs, and what is wrong with the folder."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pleura_node.datasets.cache import CachedFilm, FilmCache
from pleura_node.datasets.duplicates import find_copies
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.labelled_film import empty_masks_in_words
from pleura_node.datasets.patients import DIFFERENT_PEOPLE
from pleura_node.imaging.film import UnusableFile
from pleura_node.parallel import in_parallel
from pleura_node.training.example import Example
from pleura_shared.errors import listing
from pleura_shared.progress import track
from pleura_shared.records import fold


@dataclass(frozen=True)
class Cohort:
    """For the site's operator only: none of this may leave."""

    films: dict[str, list[CachedFilm]]  # by patient
    warnings: list[str]
    errors: list[str]  # private training must not start while there are any

    def patients(self) -> list[list[Callable[[], Example]]]:
        return [[film.load for film in films] for films in self.films.values()]

    def summary(self) -> str:
        films = [film for own in self.films.values() for film in own]
        labels = Counter(structure for film in films for structure in film.structures)
        labelled = ", ".join(f"{count} with {name}" for name, count in sorted(labels.items())) or "none labelled"
        return f"{len(films)} films of {len(self.films)} patients ({labelled})."


def load_cohort(folder: LabelledFolder, cache_path: Path, *, one_film_per_patient: bool = False) -> Cohort:
    listed, strays = folder.listed_patients()
    different_people = folder.patient_files.different_people()
    cache = FilmCache(cache_path, folder)

    def read(image_id: str) -> CachedFilm | str:
        try:
            return cache.get(image_id)
        except UnusableFile as reason:
            return f"{folder.images[image_id].relative_to(folder.root)}: {reason}"

    outcomes = list(track(in_parallel(read, folder.images), "Reading films", len(folder.images)))
    films = [outcome for outcome in outcomes if isinstance(outcome, CachedFilm)]
    cache.keep_only(films)

    # Films that are left out count here too, for one may be the only link between a PatientID and a listed patient.
    tagged = {name: fold(patient) for name in folder.images if (patient := folder.identity(name).patient)}
    owners = _owners(tagged, listed)
    # A film that has a PatientID and no owner could be any of the patients among whom the table splits that ID.
    unknown = [film.id for film in films if film.id not in owners and (film.id in tagged or not one_film_per_patient)]
    patients = [owners.get(film.id, f"film:{film.id}") for film in films]
    by_patient = defaultdict(list)
    for film, patient in zip(films, patients, strict=True):
        by_patient[patient].append(film)

    warnings = listing("These files are left out", [outcome for outcome in outcomes if isinstance(outcome, str)])
    warnings += listing("Empty masks", [line for film in films for line in empty_masks_in_words(film.id, film.empty)])
    warnings += folder.notes()
    warnings += listing(
        "These films have one PatientID, and patients.csv splits them. If they are one person's, give them one patient",
        _splits(tagged, listed),
    )
    errors = [] if films else [f"{folder.root} has no usable film."]
    errors += listing("These labels could mean several films", folder.problems)
    stray_rows = listing("These rows of patients.csv name no film; mend or delete them", strays)
    if all(film.id in listed for film in films):
        warnings += stray_rows
    else:  # a stray row may be a mistyped one, which would split its patient in two
        errors += stray_rows
    errors += listing(
        "These films have no known patient. List them in patients.csv (id,patient) or, if nobody has two films, "
        "pass --one-film-per-patient",
        unknown,
    )
    errors += listing(
        "The same film is filed under two patients. Delete the duplicate, or give both one patient in patients.csv. "
        f"If they really are different people, list both films in {DIFFERENT_PEOPLE}, one to a line",
        list(find_copies(films, patients, different_people)),
    )
    return Cohort(dict(by_patient), warnings, errors)


def _owners(tagged: dict[str, str], listed: dict[str, str]) -> dict[str, str]:
    """`patients.csv` first, then DICOM's PatientID. An unlisted film follows listed ones that have its ID."""
    owners = {image_id: fold(patient) for image_id, patient in listed.items()}
    aliases = _aliases(tagged, listed)
    for image_id, patient_id in tagged.items():
        candidates = list(aliases.get(patient_id, [patient_id]))
        if image_id not in owners and len(candidates) == 1:
            owners[image_id] = candidates[0]
    return {image_id: f"patient:{owner}" for image_id, owner in owners.items()}


def _splits(tagged: dict[str, str], listed: dict[str, str]) -> list[str]:
    """For each PatientID that the table gives to several patients, two of its films."""
    groups = [list(films.values()) for films in _aliases(tagged, listed).values()]
    return [" and ".join(group[:2]) for group in groups if len(group) > 1]


def _aliases(tagged: dict[str, str], listed: dict[str, str]) -> dict[str, dict[str, str]]:
    """For each PatientID, the listed patients who have it, with a film of each."""
    aliases: dict[str, dict[str, str]] = defaultdict(dict)
    for image_id, patient in listed.items():
        if image_id in tagged:
            aliases[tagged[image_id]].setdefault(fold(patient), image_id)
    return aliases
