"""For scoring the masks of raw scans: a reference goes to the mask's grid with the scan that it was drawn on."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from omtseg.data.case import Case, read_case
from omtseg.data.clinical.volume import Affine, Volume
from omtseg.data.find.files import CaseFiles
from omtseg.data.images import placing
from omtseg.data.images.frame import Frame, Grid
from omtseg.data.masks import Mask
from omtseg.data.placed_label import moved_label
from omtseg.errors import InputError
from omtseg.metrics.boxes import Box


def beside_prediction(truth: Mask, predicted: Mask, scans: CaseFiles | None) -> tuple[Mask, Case | None]:
    """The reference where the prediction lies, and the case if it had to be read for that."""
    note = predicted.note or {}
    was_prepared = isinstance(note.get("row"), dict) and bool(note["row"].get("preparation"))
    if scans is None or (not was_prepared and _on_one_lattice(truth.grid, predicted.grid)):
        return truth, None
    # With the model's own sequences, the registration is the very one behind the prediction.
    for sequences in dict.fromkeys([scans.among(note.get("sequences") or scans.scans), tuple(scans.scans)]):
        case = read_case(replace(scans, trust=True), sequences or tuple(scans.scans), surveyed=True)
        if case.preparation is None:
            continue
        try:
            placements, (target, *_) = map(case.preparation.placements, (truth.grid, predicted.grid))
        except InputError:
            continue  # comparing the two masks will say that their grids differ
        image = dict(zip(case.modalities, case.image, strict=True))
        drawn = moved_label(truth.labels, placements, case.frame, image, case.brain).affine
        return _moved(truth, predicted.affine @ np.linalg.solve(target, drawn), predicted.grid), case
    return truth, None


def on_grid_of(case: Case, truth: Mask) -> Mask:
    """The label with which a case was read, where that case's mask lies."""
    return truth if case.label_affine is None else _moved(truth, case.label_affine, case.frame.grid)


def brain_on(case: Case, grid: Grid) -> tuple[dict[str, NDArray[np.float32]], Box]:
    """The stripped brain in each sequence, and its box in `grid`, which shares the mask's lattice."""
    volumes = {
        name: Volume(voxels, case.frame.affine) for name, voxels in zip(case.modalities, case.image, strict=True)
    }
    start, shape = Volume(case.brain, case.frame.affine).extent_in(grid.affine)
    low = start.clip(0, np.subtract(grid.shape, 1))
    part = Frame(grid, tuple(map(slice, low.tolist(), (start + shape).clip(low + 1, grid.shape).tolist())))
    return {name: volume.resampled(part.affine, part.shape) for name, volume in volumes.items()}, part.box


def _on_one_lattice(one: Grid, other: Grid) -> bool:
    with suppress(InputError):
        placing.first_voxel(one, other)
        return True
    return placing.lacks_affine(one, beside=other) or placing.lacks_affine(other, beside=one)


def _moved(mask: Mask, affine: Affine, grid: Grid) -> Mask:
    """What then lies beyond the grid stays in the reference, and so counts as missed."""
    start, labels = Volume(mask.labels, affine).labels_on(grid.affine)
    inside = placing.placed(labels, start, grid.shape)
    if np.count_nonzero(inside) == np.count_nonzero(labels):
        return replace(mask, labels=inside, grid=replace(grid, path=mask.grid.path))
    margin = np.maximum(np.maximum(-start, start + labels.shape - grid.shape), 0)
    wider = replace(grid, path=mask.grid.path).window(-margin, tuple((grid.shape + 2 * margin).tolist()))
    return replace(mask, labels=placing.placed(labels, start + margin, wider.shape), grid=wider)
