"""`pleura translate`: films redrawn in the style of a site that trained the model."""

from pathlib import Path

import numpy as np
import torch

from pleura_node.imaging.discovery import find_files, without_suffix
from pleura_node.imaging.faults import while_processing
from pleura_node.imaging.film import Film, Grey, UnusableFile, resample
from pleura_node.imaging.reader import read_film
from pleura_node.outputs import TRANSLATIONS_MARKER, claim_folder, flat_name, is_output, write_output
from pleura_node.parallel import in_parallel
from pleura_node.png import read_note, to_png, with_note
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError, listing
from pleura_shared.identity import digest
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew
from pleura_shared.progress import say, track

_TONE_SIDE = 48  # the translator sets all that is coarser than this; finer detail is the film's own


def translate_folder(folder: Path, out: Path, model_path: Path, site: str) -> int:
    """Writes `<id>.png` for each film, on its own grid, so that its masks still fit. Returns how many."""
    model = Model.load(model_path)
    network = model.network.to(best_device())
    if site not in model.card.sites:
        raise PleuraError(f"{model_path} knows no site {site!r}. Its sites are: {', '.join(model.card.sites)}.")
    files = find_files(folder, skip=lambda path: is_output(path) or path.resolve() == out.resolve())
    claim_folder(out, TRANSLATIONS_MARKER, source=folder)
    targets: dict[str, Path] = {}
    for path in files:
        file = path.relative_to(folder).as_posix()
        name = without_suffix(file)
        targets[flat_name(file) if name in targets else name] = path

    def translate_file(name: str) -> str | None:
        try:
            with while_processing():
                film = read_film(targets[name])
                grey = film.orientation.stored(translate(network, film, model.card.sites.index(site)))
                picture = to_png(np.round(grey * 255).astype(np.uint8))
                note = f"translated from {digest(targets[name].read_bytes())}"
        except UnusableFile as reason:
            return f"{targets[name].relative_to(folder)}: {reason}"
        write_output(_place(out, name, note), with_note(picture, note))
        return None

    skipped = list(filter(None, track(in_parallel(translate_file, targets), "Translating", len(targets))))
    for paragraph in listing("Skipped", skipped):
        say(paragraph)
    return len(targets) - len(skipped)


def _place(out: Path, name: str, note: str) -> Path:
    """Only this film's own translation is replaced. Two exports often give different films one path."""
    while (path := out / f"{name}.png").exists() and read_note(path) != note:
        name += f"-{note[-8:]}"
    return path


@torch.no_grad()
def translate(network: CoDAFew, film: Film, site: int) -> Grey:
    """The decoder draws at 256 px, so the film's own fine detail is put back, scaled to the new contrast."""
    small = film.small()
    drawn = network.translate(torch.from_numpy(small)[None, None].to(best_device()), site)[0, 0].cpu().numpy()
    gain = drawn.std() / (small.std() + 1e-6)
    tone = resample(resample(drawn - gain * small, _TONE_SIDE, _TONE_SIDE), *film.grey.shape)
    return np.clip(gain * film.grey + tone, 0, 1)
