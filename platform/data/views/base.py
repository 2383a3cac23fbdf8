"""What every view offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from omtseg.config.settings import Settings
from omtseg.data.images.resolution import WORKING_MM
from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap

_CUBE_SIZE_FOR_WORKING_MM = 128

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
    draws_per_read: ClassVar[int] = 1  # training samples cut from a stored volume each time that it is read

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
        """About how long one core takes to lay the grid in a scan and sample it."""
        return 0.02 + 0.4 * (self.side / 128) ** 3

    def stored_points(self, brain_mm3: float) -> float:
        """About how many points of the grid hold brain."""
        return self.side**3

    @abstractmethod
    def identity(self, focused: bool) -> Any:
        """Every setting that `place` reads, as JSON values. It names the shards."""

    @abstractmethod
    def place(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> Placement:
        """Lay the grid in `scan`, turned by `rotation` (3, 3). `tumour` is Net0's mask in phase II, else None."""

    def restore(self, state: Mapping[str, Tensor]) -> Placement:
        """The inverse of `Placement.state`."""
        return AffineMap.from_state(state)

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
