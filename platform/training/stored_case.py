"""A shard in memory: one scan with its labels and its maps, from which samples are drawn on the training device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from omtseg.data.midline import with_mirror
from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.lattice import Lattice, sample_image, sample_labels
from omtseg.omt.cube_map import SMOOTH_FROM_VOXELS
from omtseg.omt.grids import Spacing, box_filter
from omtseg.training.shards import Row

LEVELS_PER_SPREAD = 128  # of a stored intensity, for each standard deviation of its sequence in the brain
MOST_TUMOUR_VOXELS = 4096  # that are kept, to centre windows on


def scan_row(scan: Scan, labels: Tensor) -> dict[str, Tensor]:
    """A shard's first row. Whole numbers pack to half the size of floats, and lose far less than a scanner's noise."""
    inside = scan.image.flatten(1)[:, ::7][:, scan.brain.flatten()[::7]]
    spread = inside.std(1).nan_to_num_() if inside.shape[1] > 1 else inside.new_zeros(len(inside))
    largest = torch.stack([torch.maximum(*map(torch.abs, torch.aminmax(channel))) for channel in scan.image])
    steps = torch.maximum(spread / LEVELS_PER_SPREAD, largest / 32_000).clamp_(min=1e-12)
    image = torch.empty((*scan.brain.shape, len(steps)), dtype=torch.int16)
    for number, (channel, step) in enumerate(zip(scan.image, steps, strict=True)):
        image[..., number] = (channel / step).round_()
    row = {"image": image, "steps": steps, "labels": labels, "spacing_mm": torch.tensor(scan.spacing_mm)}
    if scan.present is not None:
        row["present"] = torch.tensor(scan.present)
    return row if scan.reflection is None else row | {"reflection": scan.reflection.float()}


@dataclass(frozen=True, eq=False)
class StoredCase:
    image: Tensor  # (I, J, K, C) int16
    steps: Tensor  # (C,) the scaled intensity that one level of `image` stands for
    labels: Tensor  # (I, J, K) class indices
    spacing_mm: Spacing
    maps: Sequence[Row]  # each as its view stored it
    tumour_voxels: np.ndarray  # (N, 3), on the host
    more: Row  # the `reflection` across the midline, and what only validation and fresh maps need, such as `brain`
    smoothed: Tensor | None = None  # `image` under a box of `widest_mm`, where some map's cells are that much wider
    widest_mm: float = 0.0
    present: np.ndarray | None = None  # (C,), for a model that takes any subset of its sequences

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "StoredCase":
        scan, maps = dict(rows[0]), rows[1:]
        labels = scan.pop("labels")
        tumour = np.flatnonzero(labels.numpy() != 0)
        some = tumour[:: max(1, math.ceil(len(tumour) / MOST_TUMOUR_VOXELS))]
        i, j, k = scan.pop("spacing_mm").tolist()
        return cls(
            image=scan.pop("image"),
            steps=scan.pop("steps"),
            labels=labels,
            spacing_mm=(i, j, k),
            maps=maps,
            tumour_voxels=np.stack(np.unravel_index(some, labels.shape), axis=1),
            present=scan.pop("present").numpy() if "present" in scan else None,
            more=scan,
            widest_mm=max((float(state["cell_mm"]) for state in maps if "cell_mm" in state), default=0.0),
        )

    def pinned(self) -> "StoredCase":
        """In memory that a GPU copies from while it computes."""
        maps = [
            {name: tensor.pin_memory() if name == "knots" else tensor for name, tensor in state.items()}
            for state in self.maps
        ]
        return replace(self, image=self.image.pin_memory(), labels=self.labels.pin_memory(), maps=maps)

    def to(self, device: torch.device) -> "StoredCase":
        """Ready to draw from. What the host must read stays there."""

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        maps = [{name: moved(held) if name == "knots" else held for name, held in state.items()} for state in self.maps]
        image, smoothed = moved(self.image), None
        if self.widest_mm >= SMOOTH_FROM_VOXELS * min(self.spacing_mm):
            widths = [self.widest_mm / side for side in self.spacing_mm]
            smoothed = torch.stack([box_filter(c.float(), widths).round_().short() for c in image.unbind(-1)], -1)
        return replace(
            self,
            image=image,
            smoothed=smoothed,
            steps=moved(self.steps),
            labels=moved(self.labels),
            maps=maps,
            more={name: moved(tensor) for name, tensor in self.more.items()},
        )

    def changed(self, change: Callable[[Tensor], Tensor]) -> "StoredCase":
        """The case with `change` applied to its image (I, J, K, C)."""
        smoothed = None if self.smoothed is None else change(self.smoothed)
        return replace(self, image=change(self.image), smoothed=smoothed)

    def shown(self) -> Tensor:
        """The channels that a view samples, as `Scan.shown`."""
        return with_mirror(self.intensities(), self.more.get("reflection"))

    def intensities(self) -> Tensor:
        """The scaled scan, float32 (C, I, J, K)."""
        return (self.image * self.steps).movedim(-1, 0).contiguous()

    def sample(self, lattice: Lattice) -> tuple[Tensor, Tensor]:
        """The channels of `shown` (*shape, C) in float32, and the labels (*shape)."""
        if self.smoothed is None:
            lattice = replace(lattice, knots=lattice.knots[:3])
        points = lattice.points()
        image = self._image_at(points)
        if (reflection := self.more.get("reflection")) is not None:
            knots = torch.addmm(reflection[:3, 3:], reflection[:3, :3], lattice.knots[:3].flatten(1))
            opposite = replace(lattice, knots=knots.view(3, *lattice.knots.shape[1:])).points()
            image = torch.cat([image, self._image_at(opposite + points[3:])], -1)
        return image, sample_labels(self.labels, points)

    def _image_at(self, points: list[Tensor]) -> Tensor:
        """As in prediction, each point leans towards the smoothed scan as far as its cell's variance asks."""
        image = sample_image(self.image, points)
        if self.smoothed is not None and len(points) > 3:
            voxel_mm2 = min(self.spacing_mm) ** 2
            share = points[3].square().sub_(voxel_mm2).div_(self.widest_mm**2 - voxel_mm2).clamp_(0, 1)
            image.lerp_(sample_image(self.smoothed, points), share[..., None])
        # Whole rows, because a CPU is slow to broadcast over a few channels.
        rows = image.flatten(-2).mul_(self.steps.repeat(image.shape[-2]))
        return rows.view(image.shape)


def rows_from_format_1(rows: Sequence[Row]) -> list[Row]:
    """A format 1 shard of training samples, each a finished grid, as one scan that holds them side by side."""
    images = [row["image"].movedim(-1, 0).float() for row in rows]
    if "guide" in rows[0]:  # the case itself, for fresh maps
        i, j, k = rows[0]["spacing_mm"].tolist()
        scan = Scan(images[0], rows[0]["brain"], rows[0]["guide"], (i, j, k))
        return [{**rows[0], **scan_row(scan, rows[0]["labels"])}]
    shapes = np.array([row["labels"].shape for row in rows])
    whole = (int(shapes[:, 0].sum()), *shapes[:, 1:].max(axis=0).tolist())
    image, labels = torch.zeros((len(images[0]), *whole)), torch.zeros(whole, dtype=torch.uint8)
    maps = []
    for row, grid, first, (length, width, depth) in zip(
        rows, images, (shapes[:, 0].cumsum() - shapes[:, 0]).tolist(), shapes.tolist(), strict=True
    ):
        image[:, first : first + length, :width, :depth] = grid
        labels[first : first + length, :width, :depth] = row["labels"]
        matrix = torch.eye(4, dtype=torch.float64)
        matrix[0, 3] = first
        maps.append(AffineMap(matrix, (length, width, depth), whole).state())
    return [scan_row(Scan(image, image[0] != 0, image[0], (1.0, 1.0, 1.0)), labels), *maps]
