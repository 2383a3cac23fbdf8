"""What every view offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from omtseg.config.settings import Settings
from omtseg.data.images.resolution import WORKING_MM
from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap
from omtseg.data.views.lattice import Lattice

_CUBE_SIZE_FOR_WORKING_MM = 128

State = Mapping[str, Tensor]
Predictor = Callable[[Tensor], Tensor]  # images (B, C, *spatial) to probabilities (B, R, *spatial)


class Placement(Protocol):
    """A grid of points laid in one scan."""

    def to_cube(self, volume: Tensor) -> Tensor: ...

    def to_brain(self, cube: Tensor) -> Tensor: ...

    def state(self) -> dict[str, Tensor]: ...


class View(ABC):
    """How a scan is shown to a network. A view takes what it needs from the settings, and names it in `identity`."""

    side_key: ClassVar[str] = "view.window"  # the setting that gives `side`
    spatial_dims: ClassVar[int] = 3
    magnifies: ClassVar[bool] = False  # whether a second phase can look closer at Net0's tumour
    uses_gamma: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.name = settings.view.name

    @property
    def phases(self) -> int:
        return self.settings.view.phases or (2 if self.magnifies else 1)

    @property
    @abstractmethod
    def side(self) -> int:
        """The side of a training sample."""

    @property
    def working_mm(self) -> float:
        """The voxel size at which to read scans. Finer ones are averaged down."""
        return WORKING_MM

    @property
    def placing_seconds(self) -> float:
        """About how long one core takes to lay the grid in a scan for a shard."""
        return 0.05

    @abstractmethod
    def identity(self, focused: bool) -> Any:
        """Every setting that `place` reads, as JSON values. It names the shards."""

    @abstractmethod
    def place(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> Placement:
        """Lay the grid in `scan`, turned by `rotation` (3, 3). `tumour` is Net0's mask in phase II, else None."""

    def store(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> State:
        """What a shard keeps of one placement, from which training draws."""
        placement = self.place(scan, tumour, gamma, rotation)
        return self.stored(placement, scan)

    def stored(self, placement: Placement, scan: Scan) -> State:
        """The placement in a small form. `cell_mm`, if given, is the side of its widest cells."""
        if not isinstance(placement, AffineMap):
            return placement.state()
        cell_mm = (placement.matrix[:3, :3].norm(dim=1) * torch.tensor(scan.spacing_mm)).max()
        return {**placement.state(), "cell_mm": cell_mm}

    def restore(self, state: State) -> Placement:
        """The inverse of `stored`. The state also holds the scan's `brain`."""
        return AffineMap.from_state(state)

    def lattice(
        self, state: State, tumour_voxels: np.ndarray, rng: np.random.Generator | None, device: torch.device
    ) -> Lattice | None:
        """Where the points of one training sample lie, or without `rng` those of the whole grid.

        None makes training sample the whole restored placement and cut it with `draw`, which is slower.
        """
        if "matrix" not in state or (rng is not None and type(self).draw is not View.draw):
            return None
        start, shape = np.zeros(3, int), tuple(state["shape"].tolist())
        if rng is not None:
            start, shape = self.window_in(state, tumour_voxels, rng)
        return Lattice.regular(state["matrix"], start, shape, float(state.get("cell_mm", 0)), device)

    def window_in(
        self, state: State, tumour_voxels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, tuple[int, ...]]:
        """The first point and the shape of the part of a regular grid that one sample shows."""
        return np.zeros(3, int), tuple(state["shape"].tolist())

    def draw(self, image: Tensor, labels: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Cut one training sample from a placed image (C, A, B, D) and its labels (A, B, D)."""
        return image, labels

    def infer(self, predict: Predictor, image: Tensor, stride: int) -> Tensor:
        """Probabilities (R, A, B, D) for a whole placed image. The network needs sides that `stride` divides."""
        return predict(image[None])[0]


class CubeView(View):
    """A view that shows all that it sees in one cube, and can magnify a tumour in it."""

    magnifies = True
    side_key = "omt.size"

    @property
    def working_mm(self) -> float:
        return WORKING_MM * min(_CUBE_SIZE_FOR_WORKING_MM / self.side, 1)
