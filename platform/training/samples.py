"""Turn one case into training and validation samples. The label rides along and never shapes a cube."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from omtseg.data.case import Case
from omtseg.data.scan import Scan, packed
from omtseg.data.views import Placement
from omtseg.data.views.affine import rotation_by
from omtseg.models.phase import Phase
from omtseg.training.shards import Sample

MISSED_SHARE = 0.08  # of varied samples pretend that Net0 found nothing
SHIFT_MM = 4.0


def varied_tumour(probability: Tensor, spacing_mm: Sequence[float], rng: np.random.Generator) -> Tensor:
    """Net0's mask with errors like those it makes on new patients: too small or large, displaced, cut, or missed."""
    tumour = probability > rng.uniform(0.1, 0.95)
    if rng.random() < MISSED_SHARE:
        return torch.zeros_like(tumour)
    if rng.random() < 0.2 and tumour.any():
        axis = int(rng.integers(3))
        present = tumour.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0]
        cut = int(present[rng.integers(len(present))])
        tumour.movedim(axis, 0)[slice(cut) if rng.random() < 0.5 else slice(cut + 1, None)] = False
    shifts = [round(rng.normal(0, SHIFT_MM / 2) / side) for side in spacing_mm]
    # Padding one end and cropping the other shifts without wrapping round.
    return torch.nn.functional.pad(tumour, [amount for shift in reversed(shifts) for amount in (shift, -shift)])


def training_sample(
    phase: Phase, scan: Scan, labels: Tensor, located: Tensor | None, gamma: float, rng: np.random.Generator | None
) -> Sample:
    """One sample. `located` is the probability from the phase before. With `rng`, its mask and the pose are varied."""
    tumour, rotation = _tumour(phase, located), None
    if rng is not None:
        if located is not None:
            tumour = varied_tumour(located, scan.spacing_mm, rng)
        if limit := phase.sampling.rotation_degrees:
            axis = rng.normal(size=3)
            rotation = rotation_by(list(axis / np.linalg.norm(axis) * limit * rng.random() ** (1 / 3)))
    placement = phase.view.place(scan, tumour, gamma, rotation)
    return {"image": _stored_image(placement, scan), "labels": placement.to_cube(labels)}


def variants(phase: Phase) -> list[float]:
    """The γ of each stored sample. Samples that could not differ are stored once."""
    sampling = phase.sampling
    if sampling.tumour_threshold is not None or sampling.rotation_degrees:
        return list(sampling.gammas) * sampling.copies
    return list(sampling.gammas if phase.view.uses_gamma else sampling.gammas[:1])


def fresh_sample(phase: Phase, cached: Sample, rng: np.random.Generator) -> Sample:
    """A new map of a cached case, with γ anywhere in the range of the phase's."""
    i, j, k = cached["spacing_mm"].tolist()
    scan = Scan(cached["image"].movedim(-1, 0).float().contiguous(), cached["brain"], cached["guide"], (i, j, k))
    gamma = rng.uniform(min(phase.sampling.gammas), max(phase.sampling.gammas))
    return training_sample(phase, scan, cached["labels"], cached.get("located"), gamma, rng)


def training_samples(
    phase: Phase, scan: Scan, case: Case, located: Tensor | None, seed: int
) -> Iterator[tuple[float, Sample]]:
    """`view.copies` samples for each γ. The first is as prediction would see it, and the others are varied.

    With `train.fresh_views` it is the case itself instead, from which `fresh_sample` draws.
    """
    assert case.labels is not None
    labels = torch.from_numpy(case.labels)
    if phase.sampling.fresh_views:
        cached = {"image": packed(scan.image).movedim(0, -1), "brain": scan.brain, "guide": scan.guide}
        cached |= {"labels": labels, "spacing_mm": torch.tensor(scan.spacing_mm)}
        yield math.nan, cached if located is None else {**cached, "located": located.half()}
        return
    for index, gamma in enumerate(variants(phase)):
        rng = np.random.default_rng([seed, index]) if index else None
        yield gamma, training_sample(phase, scan, labels, located, gamma, rng)


def validation_sample(phase: Phase, scan: Scan, case: Case, located: Tensor | None) -> Sample:
    """The input that prediction would see, with the way back and the truth on the scan's own grid."""
    assert case.labels is not None
    placement = phase.view.place(scan, _tumour(phase, located), phase.sampling.predict_gamma)
    return {
        "image": _stored_image(placement, scan),
        "brain": scan.brain,
        "truth": torch.from_numpy(case.labels),
        "class_voxels": torch.tensor(case.class_voxels),
        **placement.state(),
    }


def _tumour(phase: Phase, located: Tensor | None) -> Tensor | None:
    threshold = phase.sampling.tumour_threshold
    return None if located is None or threshold is None else located >= threshold


def _stored_image(placement: Placement, scan: Scan) -> Tensor:
    return packed(placement.to_cube(scan.image)).movedim(0, -1)
