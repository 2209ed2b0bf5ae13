"""Phantom hospitals on disk, as labelled folders of DICOM."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from pleura_node.imaging.film import Grey, Mask
from pleura_node.png import to_png
from pleura_shared.phantom import STRUCTURES, Scanner, draw_chest, pose
from pleura_shared.structures import DEFAULT

_TIGHT_MARGIN = 0.02  # of the film's height


def drawn_tightly(mask: Mask) -> Mask:
    depth = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return depth > _TIGHT_MARGIN * len(mask)


@dataclass(frozen=True)
class PhantomSite:
    scanner: Scanner
    structures: tuple[str, ...] = DEFAULT
    bits: int = 12
    inverse: bool = False  # MONOCHROME1
    side: int = 384
    tight_lungs: bool = False  # drawn inside their edge, by a convention that the bundled weights do not know

    def write(self, folder: Path, seeds: range) -> Path:
        """One patient, with one film, for each seed."""
        for name in ("images", *self.structures):
            (folder / name).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            rng, name = np.random.default_rng(seed), f"phantom-{seed:04}"
            chest = pose(draw_chest(rng), rng, self.side)
            dataset = self.radiograph(self.scanner.expose(chest.attenuation, rng), name)
            dataset.save_as(folder / "images" / f"{name}.dcm", enforce_file_format=True)
            for structure in self.structures:
                mask = chest.masks[STRUCTURES.index(structure)] > 0.5
                if self.tight_lungs and structure == "lungs":
                    mask = drawn_tightly(mask)
                (folder / structure / f"{name}.png").write_bytes(to_png(mask))
        return folder

    def radiograph(self, grey: Grey, patient: str) -> Dataset:
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.SOPClassUID, dataset.Modality = uid.ComputedRadiographyImageStorage, "CR"
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
        dataset.PatientID, dataset.PatientName = patient, f"PHANTOM^{patient}"
        dataset.BodyPartExamined, dataset.ViewPosition, dataset.PatientOrientation = "CHEST", "PA", ["L", "F"]
        dataset.ImagerPixelSpacing = [round(400 / grey.shape[1], 4)] * 2
        dataset.WindowCenter, dataset.WindowWidth = 2 ** (self.bits - 1), 2**self.bits
        stored = np.round((1 - grey if self.inverse else grey) * (2**self.bits - 1))
        photometric = "MONOCHROME1" if self.inverse else "MONOCHROME2"
        dataset.set_pixel_data(stored.astype(np.uint16 if self.bits > 8 else np.uint8), photometric, self.bits)
        return dataset
