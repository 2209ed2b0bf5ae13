"""The films that a model is adapted to."""

import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.masks import MASK_SUFFIXES, BadLabel
from pleura_node.datasets.pairs import Labelled, Pair, open_labelled
from pleura_node.imaging.discovery import find_files
from pleura_node.imaging.film import InputFormat, UnusableFile
from pleura_node.imaging.reader import Source, read_film
from pleura_node.outputs import is_results_folder
from pleura_node.training.example import Example
from pleura_shared.errors import PleuraError, listing

MAX_LABELLED = 500


def read_inputs(
    labelled: Path | Iterable[Pair] | None,
    unlabelled: Path | Iterable[Source] | None,
    input_format: InputFormat,
    max_others: int,
) -> tuple[list[Example], list[Example]]:
    """The films with masks, and a sample of those without, from both."""
    films, spare = _read_labelled(open_labelled(labelled), input_format) if labelled is not None else ([], [])
    extra = list(find_files(unlabelled, skip=is_results_folder) if isinstance(unlabelled, Path) else unlabelled or ())
    others = list(islice(chain(_sample(extra, input_format), _sample(spare, input_format)), max_others))
    if unlabelled and not others:
        raise PleuraError("None of the unlabelled films can be used.")
    if not (films or others):
        raise PleuraError("There is no film to adapt to. Give a labelled folder, or --unlabelled FOLDER.")
    return films, others


def _read_labelled(labelled: Labelled, input_format: InputFormat) -> tuple[list[Example], list[Source]]:
    """With so few labels, each one that cannot be used is an error."""
    films: list[Example] = []
    spare: list[Source] = []
    problems, has_segs = (
        (_strays(labelled), bool(labelled.segs)) if isinstance(labelled, LabelledFolder) else ([], False)
    )
    for image_id, source in labelled.images.items():
        try:
            if (labelled.masks[image_id] or has_segs) and (film := labelled.read(image_id, input_format)).masks:
                films.append(film.example())
            else:
                spare.append(source)
        except UnusableFile as reason:
            if labelled.masks[image_id] or isinstance(reason, BadLabel):
                problems.append(f"{image_id}: {reason}")
        if len(films) > MAX_LABELLED:
            raise PleuraError(f"Adapting takes at most {MAX_LABELLED} labelled films, and five are often enough.")
    if has_segs and not films and not problems:
        problems += ["no SEG has lungs or a heart for a film in images/; the SEG must refer to the film's own UID"]
    if problems:
        raise PleuraError(listing("Mend or remove these labels first", problems)[0])
    return films, spare


def _strays(folder: LabelledFolder) -> list[str]:
    masks = [path.relative_to(folder.root) for path in folder.orphans if path.name.lower().endswith(MASK_SUFFIXES)]
    problems = [f"{path}: no film has its name" for path in masks]
    if folder.orphans and not folder.labelled_structures:
        problems += ["no mask was found: that of images/a.dcm is lungs/a.png, lungs/a.nrrd or lungs/a.nii.gz"]
    return problems


def _sample(sources: list[Source], input_format: InputFormat) -> Iterator[Example]:
    """Shuffled, because neighbouring files are often one patient's."""
    for source in random.Random(0).sample(sources, len(sources)):
        with suppress(UnusableFile):
            yield Example.of(read_film(source, input_format).small(input_format), {})
