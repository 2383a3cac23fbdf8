"""A finished prediction: the mask, and the figures that say how far to trust it."""

import gzip
import math
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omtseg import storage
from omtseg.data.case import Case
from omtseg.data.labels import REGIONS, from_depth
from omtseg.data.survey import fingerprint
from omtseg.errors import InputError
from omtseg.infer.cleanup import clean_up
from omtseg.infer.inference import Inference
from omtseg.infer.review import review_map, review_networks, review_volume
from omtseg.metrics.overlap import dice
from omtseg.models.devices import one_thread
from omtseg.models.saved import ModelDescription
from omtseg.omt import CubeMap
from omtseg.training.loop import nested_depth


@dataclass(frozen=True, eq=False)
class Segmentation:
    """`depth` and `probabilities` lie on the grid of `case`: RAS order, cropped to the brain."""

    case: Case
    depth: NDArray[np.uint8]  # 0 background, 1 oedema, 2 necrosis, 3 enhancing
    probabilities: NDArray[np.float32]  # (3, I, J, K): WT, TC, ET
    row: dict[str, Any]  # this case's line of cases.csv
    cube: NDArray[np.float32] | None = None  # the first sequence as the main network saw it
    cube_depth: NDArray[np.uint8] | None = None

    @property
    def image(self) -> nibabel.Nifti1Image:
        """The mask with the input file's own grid, axis order and header."""
        return nibabel.Nifti1Image.from_bytes(gzip.decompress(self.encode({})))

    @property
    def mask(self) -> NDArray[np.uint8]:
        """The voxels of `image`."""
        return np.asarray(self.image.dataobj)

    def save(self, path: str, **note: Any) -> None:
        """Write the mask as .nii.gz with the input's header, and a note of what made it."""
        if not str(path).endswith(".nii.gz"):
            raise InputError(f"Masks are compressed NIfTI, so {path} must end in .nii.gz.")
        storage.write_bytes(storage.absolute(str(path)), self.encode(note))

    def encode(self, note: dict[str, Any]) -> bytes:
        """The .nii.gz that `save` writes."""
        row = {key: value for key, value in self.row.items() if key != "case"}  # a renamed mask must not name a patient
        note = note | {"labels": row["labels"], "model": row["model"], "row": row}
        return self.case.frame.encode(from_depth(self.depth, row["labels"]), note)


def finish(work: Inference, model: ModelDescription, labels: str | None = None) -> Segmentation:
    """Carry the last phase's cubes back, average them, and label the voxels."""
    case, brain = work.case, work.scan.brain
    with one_thread():
        total = torch.zeros((3, *brain.shape), device=brain.device)
        masks = []
        for cube in work.cubes:
            carried = cube.placement.to_brain(cube.values)
            total += carried
            if len(work.cubes) > 1:
                masks.append(carried >= 0.5)
        probabilities = total.mul_(brain / len(work.cubes))
        agreements = work.agreements + [
            sum(dice(*pair) for pair in zip(masks[0], other, strict=True)) / 3 for other in masks[1:]
        ]
        depth = nested_depth(probabilities, brain).cpu().numpy()
        voxel_ml = math.prod(case.spacing_mm) / 1000
        et_removed = clean_up(depth, 1000 * voxel_ml, work.settings.predict)
        final = torch.from_numpy(depth).to(brain.device)
        doubt = _doubt(probabilities, final)

        first = work.cubes[0].placement
        quality: dict[str, Any] = {}
        region_ml = case.frame.region_ml(depth)
        reasons = [*case.review_reasons, *review_volume(region_ml[0], np.count_nonzero(case.brain) * voxel_ml)]
        if isinstance(first, CubeMap):
            quality = {"folds": first.folds(), "mass_error": round(first.mass_error(), 4)}
            quality["enlarged_ratio"] = round(first.enlarged_ratio(final > 0), 2) if depth.any() else None
            reasons += review_map(first, quality["folds"])
        cube_image, cube_depth = work.shown, first.to_cube(final) if work.shown is not None else None

    reasons += review_networks(net0_found_tumour=all(tumour.any() for tumour in work.tumours), doubt=doubt)
    row = {
        "case": case.name,
        "status": "ok" if depth.any() else "nothing detected",
        "review": bool(reasons),
        "review_reason": "; ".join(reasons),
        "doubt": round(doubt, 4),
        **{f"{name.lower()}_ml": round(ml, 3) for name, ml in zip(REGIONS, region_ml, strict=True)},
        "agreement": round(sum(agreements) / len(agreements), 4) if agreements else None,
        "et_removed_ml": round(et_removed * voxel_ml, 3),
        **quality,
        "labels": labels or model.labels,
        "trained_on": fingerprint(case) in model.training.fingerprints,
        "model": model.id,
    }
    shown = [None if tensor is None else tensor.cpu().numpy() for tensor in (cube_image, cube_depth)]
    return Segmentation(case, depth, probabilities.cpu().numpy(), row, *shown)


def _doubt(probabilities: Tensor, depth: Tensor) -> float:
    """One minus the mean Dice that the mask would score if the probabilities were the truth."""
    if not depth.any():
        return 1.0
    expected = []
    for region, probability in enumerate(probabilities):
        # A haze of tiny probabilities over the whole brain says nothing about the tumour.
        likely = torch.nn.functional.threshold(probability, 0.05, 0.0)
        inside = depth > region
        total = float(likely.sum()) + int(inside.count_nonzero())
        expected.append(2 * float(likely.mul_(inside).sum()) / total if total else 1.0)
    return 1 - sum(expected) / len(expected)
