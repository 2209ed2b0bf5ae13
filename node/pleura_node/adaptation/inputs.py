"""The films that a model is adapted to."""

from contextlib import suppress
from pathlib import Path

import torch

from pleura_node.imaging.film import UnusableFile
from pleura_node.imaging.reader import find_files, read_film
from pleura_node.labels.folder import LabelledFilm, LabelledFolder
from pleura_node.labels.masks import BadLabel
from pleura_node.training.example import Example
from pleura_shared.errors import PleuraError, listing

QUERIES = 2  # unlabelled films that TVGTANet is fitted to
MOST_LABELLED = 2000


def read_labelled(folder: LabelledFolder) -> tuple[list[LabelledFilm], list[LabelledFilm]]:
    """The films with masks, and a few without. With so few labels, each one that cannot be used is an error."""
    films: list[LabelledFilm] = []
    spare: list[LabelledFilm] = []
    problems = [
        f"{path.relative_to(folder.root)}: no film has its name"
        for path in folder.orphans
        if path.suffix.lower() == ".png"
    ]
    for image_id in folder.images:
        if not (folder.masks[image_id] or folder.segs or len(spare) < QUERIES):
            continue
        try:
            film = folder.read(image_id)
        except UnusableFile as reason:
            if folder.masks[image_id] or isinstance(reason, BadLabel):
                problems.append(f"{image_id}: {reason}")
            continue
        if film.masks or len(spare) < QUERIES:
            (films if film.masks else spare).append(film)
        if len(films) > MOST_LABELLED:
            raise PleuraError(f"Adapting takes at most {MOST_LABELLED} labelled films, and five are often enough.")
    if problems:
        raise PleuraError(listing("Mend or remove these labels first", problems)[0])
    if not films:
        raise PleuraError(
            f"No film in {folder.root} has a mask. The mask of images/a.dcm is lungs/a.png or heart/a.png."
        )
    return films, spare


def read_unlabelled(folder: Path) -> list[Example]:
    queries: list[Example] = []
    for path in find_files(folder):
        with suppress(UnusableFile):
            queries.append(Example(torch.from_numpy(read_film(path).small())[None], {}))
        if len(queries) == QUERIES:
            break
    if not queries:
        raise PleuraError(f"{folder} has no usable film.")
    return queries
