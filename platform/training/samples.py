"""What a case's shards hold, and the samples that are drawn from them. The label never shapes a cube."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omtseg.data.case import Case
from omtseg.data.scan import Scan
from omtseg.data.views import Placement
from omtseg.data.views.affine import rotation_by
from omtseg.data.views.lattice import Lattice
from omtseg.models.devices import one_thread
from omtseg.models.phase import Phase
from omtseg.training.degrading import shown_sequences, with_only, with_thick_slices
from omtseg.training.shards import Row
from omtseg.training.stored_case import StoredCase, scan_row
from omtseg.training.transplant import with_second_lesion

MISSED_SHARE = 0.08  # of varied samples pretend that Net0 found nothing
SHIFT_MM = 4.0
FALSE_ALARM_RADIUS_MM = (2.0, 14.0)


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


def false_alarm(scan: Scan, rng: np.random.Generator) -> Tensor:
    """A ball anywhere in the brain. Net0 has none on the cases that it learned from, and some on new patients."""
    inside = scan.brain[::2, ::2, ::2].nonzero() * 2
    centre = inside[rng.integers(len(inside))].tolist() if len(inside) else [0, 0, 0]
    i, j, k = (
        ((torch.arange(length, device=scan.brain.device) - at) * side).square_()
        for length, at, side in zip(scan.brain.shape, centre, scan.spacing_mm, strict=True)
    )
    return scan.brain & (i[:, None, None] + (j[:, None] + k) <= rng.uniform(*FALSE_ALARM_RADIUS_MM) ** 2)


def varied_map(phase: Phase, scan: Scan, located: Tensor | None, gamma: float, rng: np.random.Generator) -> Row:
    """A map in a random pose. `located` is the probability from the phase before, whose mask is varied too."""
    tumour = None if located is None else varied_tumour(located, scan.spacing_mm, rng)
    if tumour is not None and phase.sampling.false_alarms and rng.random() < phase.sampling.false_alarms:
        tumour |= false_alarm(scan, rng)
    rotation = None
    if limit := phase.sampling.rotation_degrees:
        axis = rng.normal(size=3)
        rotation = rotation_by(list(axis / np.linalg.norm(axis) * limit * rng.random() ** (1 / 3)))
    return phase.view.store(scan, tumour, gamma, rotation)


def variants(phase: Phase) -> list[float]:
    """The γ of each stored map. Maps that could not differ are stored once."""
    sampling = phase.sampling
    if sampling.tumour_threshold is not None or sampling.rotation_degrees:
        return list(sampling.gammas) * sampling.copies
    return list(sampling.gammas if phase.view.uses_gamma else sampling.gammas[:1])


def training_rows(
    phase: Phase, scan: Scan, case: Case, located: Tensor | None, seed: int, alone: Mapping[int, Tensor] | None = None
) -> Iterator[tuple[float, Row]]:
    """The scan, and then `view.copies` maps for each γ. The first is as prediction would lay it, and the rest vary.

    `alone` is Net0's probability from each sequence by itself. Half of the maps follow one of those, and say so in
    `sequence`, so that a sample with hidden sequences can have a map that none of them has shaped.

    With `train.fresh_views` there are no maps, and the scan's row holds all that is needed to make them.
    """
    assert case.labels is not None
    first = scan_row(scan, torch.from_numpy(case.labels))
    if phase.sampling.fresh_views:
        first |= {"brain": scan.brain} | ({} if scan.guide is None else {"guide": scan.guide})
        by_name = {"located": located} | {f"located by {sequence}": each for sequence, each in (alone or {}).items()}
        first |= {name: each.half() for name, each in by_name.items() if each is not None}
    yield math.nan, first
    if phase.sampling.fresh_views:
        return
    gammas, lone = variants(phase), list(alone or ())
    with_all = len(gammas) - len(gammas) // 2 if lone else len(gammas)
    for index, gamma in enumerate(gammas[:with_all]):
        if index:
            yield gamma, varied_map(phase, scan, located, gamma, np.random.default_rng([seed, index]))
        else:
            yield gamma, phase.view.store(scan, _tumour(phase, located), gamma)
    for index in range(max(len(gammas) - with_all, len(lone))) if alone else ():
        assert alone
        sequence, gamma = lone[index % len(lone)], gammas[(index + index // len(lone)) % len(gammas)]
        state = varied_map(phase, scan, alone[sequence], gamma, np.random.default_rng([seed, with_all + index]))
        yield gamma, {**state, "sequence": torch.tensor(sequence)}


def validation_rows(phase: Phase, scan: Scan, case: Case, located: Tensor | None) -> Iterator[tuple[float, Row]]:
    """The scan with its truth, and the one map that prediction would lay in it."""
    assert case.labels is not None
    gamma, more = phase.sampling.predict_gamma, {"brain": scan.brain, "class_voxels": torch.tensor(case.class_voxels)}
    yield math.nan, scan_row(scan, torch.from_numpy(case.labels)) | more
    yield gamma, phase.view.stored(phase.view.place(scan, _tumour(phase, located), gamma), scan)


def training_case(phase: Phase, rows: Sequence[Row]) -> StoredCase:
    """A training shard's case. If it has no maps, one is made, to tell how far the scan must be smoothed."""
    case = StoredCase.of(rows)
    if case.maps:
        return case
    state = phase.view.store(_scan_of(case), _tumour(phase, case.more.get("located")), phase.sampling.predict_gamma)
    return replace(case, widest_mm=float(state.get("cell_mm", 0)))


def _scan_of(case: StoredCase) -> Scan:
    return Scan(case.intensities(), case.more["brain"], case.more.get("guide"), case.spacing_mm)


def draw_sample(phase: Phase, case: StoredCase, variant: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """One sample, on the case's device: the image (*spatial, C) in float32, and the labels (*spatial)."""
    view, device = phase.view, case.image.device
    if phase.schedule.second_lesions and rng.random() < phase.schedule.second_lesions:
        case = with_second_lesion(case, rng)
    if phase.augment.thick_slices and rng.random() < phase.augment.thick_slices:
        case = with_thick_slices(case, rng)
    only: list[int] = []  # the sequences that are shown, if some are hidden
    if case.present is not None:
        shown = shown_sequences(case.present, phase.augment.missing, rng)
        if shown is not case.present:
            case, only = with_only(case, shown, rng), np.flatnonzero(shown).tolist()
    state = _stored_map(case, only, variant, rng) if case.maps else _fresh_map(phase, case, only, rng)
    if (lattice := view.lattice(state, case.tumour_voxels, rng, device)) is None:
        case, lattice = _cut_by_view(phase, case, state, rng)
    if phase.augment.orientations != "none":
        lattice = lattice.turned(rng, view.spatial_dims, swaps=phase.augment.orientations == "all")
    image, labels = case.sample(lattice)
    return (image, labels) if view.spatial_dims == 3 else (image[:, :, 0], labels[:, :, 0])


def _stored_map(case: StoredCase, only: list[int], variant: int, rng: np.random.Generator) -> Row:
    """A map that no hidden sequence has shaped. In the first phase, no sequence has shaped any."""
    if fitting := [state for state in case.maps if only and "sequence" in state and int(state["sequence"]) in only]:
        return fitting[rng.integers(len(fitting))]
    maps = [state for state in case.maps if "sequence" not in state]
    return maps[variant % len(maps)]


def _fresh_map(phase: Phase, case: StoredCase, only: list[int], rng: np.random.Generator) -> Row:
    """A new map, with γ anywhere in the range of the phase's."""
    gamma = rng.uniform(min(phase.sampling.gammas), max(phase.sampling.gammas))
    located = case.more.get(f"located by {rng.choice(only)}" if only else "located")
    with one_thread():
        return varied_map(phase, _scan_of(case), located, gamma, rng)


def _cut_by_view(phase: Phase, case: StoredCase, state: Row, rng: np.random.Generator) -> tuple[StoredCase, Lattice]:
    """For a view with a placement or a `draw` of its own: its sample, as a case that a lattice covers exactly."""
    device = case.image.device
    brain = case.more["brain"] if "brain" in case.more else (case.image != 0).any(-1)
    on_device = {name: tensor.to(device) for name, tensor in state.items()}
    placement = phase.view.restore({"brain": brain, "spacing_mm": torch.tensor(case.spacing_mm), **on_device})
    image, labels = phase.view.draw(placement.to_cube(case.shown()), placement.to_cube(case.labels), rng)
    if phase.view.spatial_dims == 2:
        image, labels = image[..., None], labels[..., None]
    image, steps = image.movedim(0, -1).contiguous(), case.steps.new_ones(len(image))
    cut = replace(case, image=image, steps=steps, labels=labels.contiguous(), smoothed=None, more={})
    return cut, Lattice.regular(torch.eye(4), np.zeros(3, int), tuple(labels.shape), 0, device)


class ValidationInput(NamedTuple):
    image: Tensor  # (C, ...) as the network takes it
    placement: Placement
    brain: Tensor
    truth: Tensor  # (I, J, K) class indices
    class_voxels: list[int]


def validation_input(phase: Phase, rows: Sequence[Row], device: torch.device) -> ValidationInput:
    view, class_voxels = phase.view, rows[0]["class_voxels"].tolist()
    if len(rows) == 1:  # format 1 stored the finished input
        row = {name: tensor.to(device) for name, tensor in rows[0].items()}
        return ValidationInput(row["image"].movedim(-1, 0), view.restore(row), row["brain"], row["truth"], class_voxels)
    case = StoredCase.of(rows).to(device)
    state = {name: tensor.to(device) for name, tensor in rows[1].items()}
    placement = view.restore({"brain": case.more["brain"], "spacing_mm": rows[0]["spacing_mm"], **state})
    if "knots" in state and (lattice := view.lattice(state, case.tumour_voxels, None, device)):
        image = case.sample(lattice)[0].movedim(-1, 0)
    else:
        image = placement.to_cube(case.shown())
    return ValidationInput(image, placement, case.more["brain"], case.labels, class_voxels)


def _tumour(phase: Phase, located: Tensor | None) -> Tensor | None:
    threshold = phase.sampling.tumour_threshold
    return None if located is None or threshold is None else located >= threshold
