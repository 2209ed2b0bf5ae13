"""A site's patients: who they are, which films are theirs, and what is wrong with the folder."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pleura_node.datasets.cache import CachedFilm, FilmCache
from pleura_node.datasets.duplicates import find_copies
from pleura_node.datasets.folder import LabelledFolder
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
    (listed, strays), cache = folder.listed_patients(), FilmCache(cache_path, folder)

    def read(image_id: str) -> CachedFilm | str:
        try:
            return cache.get(image_id)
        except UnusableFile as reason:
            return f"{folder.images[image_id].relative_to(folder.root)}: {reason}"

    outcomes = list(track(in_parallel(read, folder.images), "Reading films", len(folder.images)))
    films = [outcome for outcome in outcomes if isinstance(outcome, CachedFilm)]
    cache.keep_only(films)

    owners = _owners(films, listed)
    unknown = [] if one_film_per_patient else [film.id for film in films if film.id not in owners]
    patients = [owners.get(film.id, f"film:{film.id}") for film in films]
    by_patient = defaultdict(list)
    for film, patient in zip(films, patients, strict=True):
        by_patient[patient].append(film)
    copies = list(find_copies(films, patients))

    warnings = listing("These files are left out", [outcome for outcome in outcomes if isinstance(outcome, str)])
    warnings += listing("These labels match no film", [str(path.relative_to(folder.root)) for path in folder.orphans])
    warnings += listing(
        "These films look like duplicates, but have different patients; check that they are different people",
        [f"{a} and {b}" for a, b, exact in copies if not exact],
    )
    errors = [] if films else [f"{folder.root} has no usable film."]
    # While films are unlisted, a stray row may be a mistyped one, which would split its patient in two.
    (warnings if all(film.id in listed for film in films) else errors).extend(
        listing("These rows of patients.csv name no film; mend or delete them", strays)
    )
    errors += listing(
        "These films have no known patient. List them in patients.csv (id,patient) or, if nobody has two films, "
        "pass --one-film-per-patient",
        unknown,
    )
    errors += listing(
        "The same film is filed under two patients. Delete the duplicate, or give both one patient in patients.csv",
        [f"{a} and {b}" for a, b, exact in copies if exact],
    )
    return Cohort(dict(by_patient), warnings, errors)


def _owners(films: list[CachedFilm], listed: dict[str, str]) -> dict[str, str]:
    """`patients.csv` first, then DICOM's PatientID. An unlisted film follows listed ones that have its ID."""
    owners = {film.id: f"patient:{fold(listed[film.id])}" for film in films if film.id in listed}
    aliases = defaultdict(set)
    for film in films:
        if film.id in owners and film.header_patient:
            aliases[fold(film.header_patient)].add(owners[film.id])
    for film in films:
        if film.id not in owners and film.header_patient:
            candidates = aliases.get(fold(film.header_patient), {f"patient:{fold(film.header_patient)}"})
            if len(candidates) == 1:
                (owners[film.id],) = candidates
    return owners
