"""The films that a model is adapted to."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.labelled_film import LabelledFilm, empty_masks_in_words
from pleura_node.datasets.masks import mask_id
from pleura_node.datasets.pairs import Labelled, LabelledPairs, Pair
from pleura_node.imaging.discovery import find_files
from pleura_node.imaging.film import Film, InputFormat, UnusableFile
from pleura_node.imaging.reader import Source, read_film
from pleura_node.outputs import is_output
from pleura_node.training.example import Example
from pleura_shared.errors import PleuraError, listing
from pleura_shared.progress import say
from pleura_shared.structures import DEFAULT

MAX_LABELLED = 500
Unread = Callable[[InputFormat], Film]


@dataclass(frozen=True)
class PatientFilm(Example):
    patient: str  # the film's own id, if nothing says whose it is


def read_inputs(
    labelled: Path | Iterable[Pair] | None,
    unlabelled: Path | Iterable[Source] | None,
    input_format: InputFormat,
    max_others: int,
    asked: Iterable[str] = (),
) -> tuple[list[PatientFilm], list[Example]]:
    """The films with masks, and a sample of those without, from both. `asked` are structures, whatever their names."""
    opened = LabelledFolder(labelled, also=asked) if isinstance(labelled, Path) else LabelledPairs(labelled or ())
    films, spare = _read_labelled(opened, input_format)
    sources = find_files(unlabelled, skip=is_output) if isinstance(unlabelled, Path) else unlabelled or ()
    extra: list[Unread] = [partial(read_film, source) for source in sources]
    others = list(islice(chain(_sample(extra, input_format), _sample(spare, input_format)), max_others))
    if unlabelled and not others:
        raise PleuraError("None of the unlabelled films can be used.")
    if not (films or others):
        raise PleuraError("There is no film to adapt to. Give a labelled folder, or --unlabelled FOLDER.")
    return films, others


def _read_labelled(labelled: Labelled, input_format: InputFormat) -> tuple[list[PatientFilm], list[Unread]]:
    """With so few labels, each one that cannot be used is an error."""
    films: list[PatientFilm] = []
    spare: list[Unread] = []
    problems = _strays(labelled) if isinstance(labelled, LabelledFolder) else []
    notes = labelled.notes()
    listed = labelled.listed_patients()[0] if isinstance(labelled, LabelledFolder) else {}
    for image_id in labelled.images:
        try:
            film = labelled.read(image_id, input_format) if labelled.structures_of(image_id) else None
        except UnusableFile as reason:
            if labelled.masks[image_id] or isinstance(reason, BadLabel):
                problems.append(f"{image_id}: {reason}")
            continue
        if film:
            notes += empty_masks_in_words(image_id, film.empty)
        if film and film.masks:
            tagged = labelled.identity(image_id).patient if isinstance(labelled, LabelledFolder) else None
            seen = film.example()
            films.append(PatientFilm(seen.image, seen.masks, listed.get(image_id) or tagged or image_id))
        else:
            spare.append(partial(labelled.film, image_id))
        if len(films) > MAX_LABELLED:
            raise PleuraError(f"Adapting takes at most {MAX_LABELLED} labelled films, and five are often enough.")
    if problems:
        raise PleuraError(listing("Mend or remove these labels first", problems)[0])
    if not films and (notes or labelled.labelled_structures):  # labels were meant, and going on would hide their loss
        example = f"The mask of images/a.dcm is {DEFAULT[0]}/a.png, or a SEG that refers to the film's own UID."
        raise PleuraError("\n".join([f"No label can be used. {example}", *notes]))
    for note in notes:
        say(note)
    return films, spare


def _strays(folder: LabelledFolder) -> list[str]:
    masks = [path.relative_to(folder.root) for path in folder.orphans if mask_id(path.name)]
    return [*(f"{path}: no film has its name" for path in masks), *folder.problems]


def _sample(films: list[Unread], input_format: InputFormat) -> Iterator[Example]:
    """Shuffled, because neighbouring files are often one patient's."""
    for read in random.Random(0).sample(films, len(films)):
        with suppress(UnusableFile):
            yield LabelledFilm.of("", read(input_format), {}, input_format).example()
