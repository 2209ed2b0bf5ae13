"""Where the frozen networks' weights come from: the model hub, or a folder that was carried in."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.progress import say

FOLDER_VARIABLE = "PLEURA_NETWORKS"


@dataclass(frozen=True)
class Weights:
    repository: str
    file: str
    commit: str
    sha256: str

    @property
    def name(self) -> str:
        return f"{self.repository.partition('/')[2]}.safetensors"

    def locate(self) -> Path:
        """With a folder in `FOLDER_VARIABLE`, the hub is never contacted."""
        folder = os.environ.get(FOLDER_VARIABLE)
        return self._checked(Path(folder) / self.name if folder else self._from_hub())

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / self.name, self._checked(self._from_hub()).read_bytes())

    def _checked(self, path: Path) -> Path:
        if not path.is_file():
            raise PleuraError(f"{path} is missing. Run `pleura download` where there is internet, and copy its folder.")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.sha256:
                raise PleuraError(f"{path} does not have the SHA-256 of {self.repository}. Delete it and get it again.")
        return path

    def _from_hub(self) -> Path:
        if isinstance(cached := try_to_load_from_cache(self.repository, self.file, revision=self.commit), str):
            return Path(cached)
        say(f"Downloading {self.repository}. This happens once.")
        try:
            return Path(hf_hub_download(self.repository, self.file, revision=self.commit))
        except Exception as error:  # the hub's client raises many kinds
            raise PleuraError(
                f"Could not download {self.repository} from huggingface.co ({type(error).__name__}). Without "
                "internet, run `pleura download` on another machine, and give its folder as --networks."
            ) from error


RESNET = Weights(
    "timm/resnet50.tv_in1k",
    "model.safetensors",
    "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
)
CLIP = Weights(
    "timm/vit_base_patch16_clip_224.openai",
    "open_clip_model.safetensors",
    "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "4b8699299b1e8997753c64b052ba32031449d5d853f55a039148560ee02b820f",
)


def download(folder: Path) -> None:
    for weights in (RESNET, CLIP):
        weights.save(folder)
