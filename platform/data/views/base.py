"""What every view offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from omtseg.config.settings import Settings
from omtseg.data.scan import Scan
from omtseg.data.views.affine import AffineMap

Predictor = Callable[[Tensor], Tensor]  # images (B, C, *spatial) to probabilities (B, R, *spatial)


class Placement(Protocol):
    """A grid of points laid in one scan."""

    def to_cube(self, volume: Tensor) -> Tensor: ...

    def to_brain(self, cube: Tensor) -> Tensor: ...

    def state(self) -> dict[str, Tensor]: ...


class View(ABC):
    spatial_dims: ClassVar[int] = 3
    magnifies: ClassVar[bool] = False  # whether a second phase can look closer at Net0's tumour
    uses_gamma: ClassVar[bool] = False
    draws_per_read: ClassVar[int] = 1  # training samples cut from a stored volume each time that it is read

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def phases(self) -> int:
        return self.settings.view.phases or (2 if self.magnifies else 1)

    @property
    @abstractmethod
    def side(self) -> int:
        """The side of a training sample."""

    @abstractmethod
    def identity(self, focused: bool) -> Any:
        """Every setting that `place` reads, as JSON values. It names the shards."""

    @abstractmethod
    def place(self, scan: Scan, tumour: Tensor | None, gamma: float, rotation: Tensor | None = None) -> Placement:
        """Lay the grid in `scan`, turned by `rotation` (3, 3). `tumour` is Net0's mask in phase II, else None."""

    def restore(self, state: Mapping[str, Tensor]) -> Placement:
        """The inverse of `Placement.state`."""
        return AffineMap.from_state(state)

    def draw(self, image: Tensor, depth: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Cut one training sample from a placed image (C, A, B, D) and its labels (A, B, D)."""
        return image, depth

    def infer(self, predict: Predictor, image: Tensor, stride: int) -> Tensor:
        """Probabilities (R, A, B, D) for a whole placed image. The network needs sides that `stride` divides."""
        return predict(image[None])[0]
