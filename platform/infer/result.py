"""A finished prediction: the mask, and the figures that say how far to trust it."""

import gzip
import math
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, repeat
from statistics import fmean
from typing import Any

import nibabel
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omtseg import storage
from omtseg.config.schemes import SCHEMES
from omtseg.config.task import Task
from omtseg.data.case import Case
from omtseg.data.clinical.review import review_edge, review_field_of_view
from omtseg.data.images.frame import Frame, Grid, ResampledFrame
from omtseg.data.labels import Labels, by_region, in_region, in_task, to_values, volume_column
from omtseg.data.survey import fingerprints_of
from omtseg.errors import InputError
from omtseg.infer.cleanup import Removed, clean_up
from omtseg.infer.inference import Inference
from omtseg.infer.lesions import Lesions, Probability, centre_of_brain_mm, measure_lesions, review_lesions
from omtseg.infer.review import review_map, review_networks, review_volume
from omtseg.infer.support import unsupported_regions
from omtseg.metrics.boxes import EMPTY_BOX, Box, bounding_box
from omtseg.metrics.overlap import Overlap, dice
from omtseg.models.decoding import THRESHOLD, labels_from_regions
from omtseg.models.devices import one_thread
from omtseg.models.saved import ModelDescription
from omtseg.omt import CubeMap


@dataclass(frozen=True, eq=False)
class Segmentation:
    """`labels` and `probabilities` lie on the grid of `case`: RAS order, cropped to the brain.

    `grid_labels` and `grid_probabilities` lie on `grid`, that of the saved mask.
    """

    case: Case
    task: Task  # in which the mask is written
    labels: Labels  # (I, J, K) class indices of `task`
    probabilities: NDArray[np.float32]  # (R, I, J, K), for each region of the model's own task
    row: dict[str, Any]  # this case's line of cases.csv
    lesions: Lesions
    cube: NDArray[np.float32] | None = None  # the first sequence as the main network saw it
    cube_labels: Labels | None = None
    native: tuple[Frame, Labels] | None = None  # where the scans were resampled: the labels in a box of `grid`

    @property
    def grid(self) -> Grid:
        """The grid of the input, and so of the saved mask, in RAS order."""
        return self.case.frame.grid

    @cached_property
    def grid_labels(self) -> Labels:
        """The class indices of the saved mask, on the whole of `grid`."""
        frame, labels = self.native or (self.case.frame, self.labels)
        return frame.whole_mask(labels)

    def grid_probabilities(self, box: Box = (slice(None),) * 3) -> NDArray[np.float32]:
        """(R, I, J, K) in a box of `grid`."""
        return self.case.frame.carried(self.probabilities, box)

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
        note |= {"brain_centre_mm": self.lesions.brain_centre_mm, "lesions": self.lesions.rows}
        if (scheme := self.task.with_sequences(())) != SCHEMES.get(scheme.name):
            note["task"] = scheme.model_dump(mode="json", exclude={"sequences"})
        frame, labels = self.native or (self.case.frame, self.labels)
        return frame.encode(to_values(labels, self.task), note)


def written_task(task: Task, scheme: Task | None) -> Task:
    """The task in which a model of `task` writes its masks, if they are asked for in `scheme`."""
    if scheme is None or scheme.with_sequences(()) == task.with_sequences(()):
        return task
    targets = {
        name: index
        for name, index in zip(task.class_names, task.indices_in(scheme)[1:], strict=True)
        if name not in task.absent
    }
    if lost := [name for name, index in targets.items() if index is None]:
        raise InputError(
            f"The model finds {' and '.join(lost)}, for which the scheme {scheme.name} has no label. "
            f"Leave out --labels to write its own, {task.name}."
        )
    return scheme.limited_to(scheme.class_names[index - 1] for index in targets.values() if index)


@dataclass(frozen=True, eq=False)
class Findings:
    """What the device made of a case, but for the probabilities. A CPU can do the rest."""

    labels: Labels  # (I, J, K) class indices of the task in which the mask is written
    doubt: float
    agreement: float | None
    removed: Removed
    sequences: tuple[str, ...]  # those that the case has
    unsupported: list[str]  # the regions of the model that they cannot show
    map_quality: dict[str, float | None]  # columns of cases.csv
    review_reasons: list[str]  # those of the map and the networks
    cube: NDArray[np.float16] | None
    cube_labels: Labels | None
    tumour_box: Box
    tumour_probability: NDArray[np.float16]  # the highest of the regions', in that box
    native: tuple[Frame, Labels] | None = None


def finish(case: Case, inference: Inference, model: ModelDescription, written: Task) -> Segmentation:
    findings, probabilities = conclude(inference, model, written, case.frame)
    return segmentation_of(case, findings, probabilities.cpu().numpy(), model, written)


def conclude(inference: Inference, model: ModelDescription, written: Task, frame: Frame) -> tuple[Findings, Tensor]:
    """Carry the last phase's cubes back, average them, and label the voxels as classes of `written`.

    Also returns the probabilities (R, I, J, K), which stay on the device.
    """
    brain, task = inference.brain, model.task
    sequences = tuple(compress(task.sequences, inference.scan.present or repeat(True)))
    with one_thread():
        probabilities, agreements = _averaged(inference, len(task.regions))
        labels = labels_from_regions(probabilities, brain, task).cpu().numpy()
        voxel_ml = math.prod(inference.scan.spacing_mm) / math.prod(inference.steps) / 1000
        removed = _cleaned_up(labels, probabilities, model, 1000 * voxel_ml)
        cleaned = torch.from_numpy(labels).to(brain.device)
        unsupported = unsupported_regions(model, inference.sequences_over(cleaned != 0))
        doubts = _doubts(probabilities, cleaned, task, unsupported)
        labels = in_task(labels, task, written)
        final = inference.on_scan_grid(torch.from_numpy(labels).to(brain.device))
        native = _native(probabilities, frame, model, written) if isinstance(frame, ResampledFrame) else None

        highest = probabilities.amax(0)
        tumour_box = bounding_box((highest >= THRESHOLD).cpu().numpy(), margin=1) or (slice(0, 1),) * 3
        tumour_probability = highest[tumour_box].half().cpu().numpy()

        first = inference.cubes[0].placement
        quality: dict[str, float | None] = {}
        reasons = []
        if isinstance(first, CubeMap):
            folds = first.folds()
            quality = {"folds": folds, "mass_error": round(first.mass_error(), 4)}
            quality["enlarged_ratio"] = round(first.enlarged_ratio(final > 0), 2) if final.any() else None
            reasons += review_map(first, folds)
        cube = cube_labels = None
        if inference.shown is not None:
            cube, cube_labels = inference.shown.cpu().numpy(), first.to_cube(final).cpu().numpy()

    reasons += review_networks(net0_found_tumour=all(tumour.any() for tumour in inference.tumours), doubts=doubts)
    findings = Findings(
        labels=labels,
        doubt=fmean(doubts.values()),
        agreement=fmean(agreements) if agreements else None,
        removed=removed,
        sequences=sequences,
        unsupported=unsupported,
        map_quality=quality,
        review_reasons=reasons,
        cube=cube,
        cube_labels=cube_labels,
        tumour_box=tumour_box,
        tumour_probability=tumour_probability,
        native=native,
    )
    return findings, probabilities


def segmentation_of(
    case: Case, findings: Findings, probabilities: NDArray[np.float32], model: ModelDescription, written: Task
) -> Segmentation:
    """Measure and review the mask."""
    labels, removed, voxel_ml = findings.labels, findings.removed, math.prod(case.spacing_mm) / 1000
    et_removed = removed.enhancing_voxels
    not_assessed = [own for own, theirs in written.shared_regions(model.task).items() if theirs in findings.unsupported]
    frame, saved = findings.native or (case.frame, labels)
    class_ml = frame.class_ml(saved, written)
    volume_reasons = review_volume(sum(class_ml), np.count_nonzero(case.brain) * voxel_ml)
    if case.preparation:
        volume_reasons += review_field_of_view(labels, case.frame, case.preparation.reference)
        volume_reasons += review_edge(labels, case.brain, case.spacing_mm) if case.preparation.brain_found_in else []
    corner = [span.start for span in findings.tumour_box]
    lesions = measure_lesions(
        frame.whole_mask(saved),
        frame.grid.affine,
        written,
        brain_centre_mm=centre_of_brain_mm(case.brain, case.frame.affine),
        probability=Probability(findings.tumour_probability, case.frame.affine, corner),
        not_assessed=not_assessed,
    )
    reasons = [*case.review_reasons, *volume_reasons, *review_lesions(lesions), *findings.review_reasons]
    scans = set(fingerprints_of(case).values())
    row = {
        "case": case.name,
        "status": "ok" if any(class_ml) else "nothing detected",
        "review": bool(reasons),
        "review_reason": "; ".join(reasons),
        "doubt": round(findings.doubt, 4),
        **{volume_column(region): round(ml, 3) for region, ml in by_region(class_ml, written).items()},
        **dict.fromkeys(map(volume_column, not_assessed)),
        "sequences": " ".join(findings.sequences),
        "not_assessed": ", ".join(not_assessed),
        **({"preparation": str(case.preparation)} if case.preparation else {}),
        "removed_pieces": removed.pieces,
        "removed_ml": round(removed.voxels * voxel_ml, 3),
        "lesions": lesions.count,
        "agreement": None if findings.agreement is None else round(findings.agreement, 4),
        **({} if et_removed is None else {"et_removed_ml": round(et_removed * voxel_ml, 3)}),
        **findings.map_quality,
        "labels": written.name,
        "trained_on": not scans.isdisjoint(model.training.fingerprints),
        "validated_on": not scans.isdisjoint(model.training.validation_fingerprints),
        "model": model.id,
    }
    cube = None if findings.cube is None else findings.cube.astype(np.float32)
    return Segmentation(
        case,
        written,
        labels,
        probabilities,
        row,
        lesions,
        cube=cube,
        cube_labels=findings.cube_labels,
        native=findings.native,
    )


def _native(
    probabilities: Tensor, frame: ResampledFrame, model: ModelDescription, written: Task
) -> tuple[Frame, Labels]:
    """Carry the probabilities to the scan's own voxels and label them there. Resampled labels would be jagged."""
    likely = bounding_box((probabilities.amax(0) >= THRESHOLD).cpu().numpy()) or (slice(0, 1),) * 3
    part = Frame(frame.grid, frame.grid_box_around(likely))
    carried = torch.from_numpy(frame.carried(probabilities.cpu().numpy(), part.box))
    labels = labels_from_regions(carried, torch.ones(part.shape, dtype=torch.bool), model.task).numpy()
    _cleaned_up(labels, carried, model, math.prod(part.spacing_mm))
    return part, in_task(labels, model.task, written)


def _cleaned_up(labels: Labels, probabilities: Tensor, model: ModelDescription, voxel_mm3: float) -> Removed:
    """Change `labels` in place. Only the probabilities around the mask leave the device."""
    box = bounding_box(labels) or EMPTY_BOX
    return clean_up(labels[box], probabilities[:, *box].cpu().numpy(), model.task, voxel_mm3, model.settings.predict)


def _averaged(inference: Inference, regions: int) -> tuple[Tensor, list[float]]:
    """The mean probabilities (R, I, J, K) on the case's grid, and every voter's and cube's Dice with the first."""
    brain, cubes = inference.scan.brain, inference.cubes
    total = torch.zeros((regions, *brain.shape), device=brain.device)
    masks = []
    for cube in cubes:
        carried = cube.placement.to_brain(cube.values)
        total += carried
        if len(cubes) > 1:
            masks.append(carried >= THRESHOLD)
    agreements = [fmean(map(dice, masks[0], other)) for other in masks[1:]]
    return inference.on_case_grid(total.div_(len(cubes))), inference.agreements + agreements


def _doubts(probabilities: Tensor, labels: Tensor, task: Task, unsupported: list[str]) -> dict[str, float]:
    """For each supported region, one minus the Dice that the mask would score if the probabilities were the truth."""
    if not labels.any() or len(unsupported) == len(task.regions):
        return dict.fromkeys(task.region_names, 1.0)
    doubts = {}
    for region, probability in zip(task.region_names, probabilities, strict=True):
        # A haze of tiny probabilities over the whole brain says nothing about the tumour.
        likely = torch.nn.functional.threshold(probability, 0.05, 0.0)
        inside = in_region(labels, task.indices(region))
        predicted, true = int(inside.count_nonzero()), float(likely.sum())
        doubts[region] = 1 - Overlap(predicted, true, shared=float(likely.mul_(inside).sum())).dice
    return {region: doubt for region, doubt in doubts.items() if region not in unsupported}
