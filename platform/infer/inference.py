"""One case on its way through the phases. This is all of prediction that needs no network.

For each phase, `project` lays the cubes and `Segmenter.forward` fills in their probabilities. They are separate
steps so that a cluster can run one on CPUs and the other on GPUs.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from omtseg.config.settings import Settings
from omtseg.data.case import Case
from omtseg.data.images.resolution import WORKING_MM
from omtseg.data.scan import Scan, packed
from omtseg.data.views import Placement, build_view
from omtseg.data.views.affine import rotation_by
from omtseg.models.devices import one_thread

# The axes about which further maps are turned, so that the cube's stretched corners fall somewhere new.
_TURN_AXES = [(1, 1, 1), (-1, 1, -1), (1, -1, -1), (-1, -1, 1), (-1, -1, -1), (1, -1, 1), (-1, 1, 1)]
MAX_TURN_DEGREES = 45.0
_CUBE_SIZE_FOR_WORKING_MM = 128


def working_mm(settings: Settings) -> float:
    """The voxel size at which to read scans for this model: 1 mm, unless its cube or its patches can use more."""
    if build_view(settings).magnifies:
        return WORKING_MM * min(_CUBE_SIZE_FOR_WORKING_MM / settings.omt.size, 1)
    return min(settings.view.spacing_mm or WORKING_MM, WORKING_MM)


@dataclass(eq=False)
class Cube:
    member: int
    placement: Placement
    values: Tensor  # the image (C, ...) and then the probabilities (R, ...)


@dataclass(eq=False)
class Inference:
    case: Case
    settings: Settings
    members: int
    scan: Scan
    cubes: list[Cube] = field(default_factory=list)
    phase: int = 0  # of the cubes
    tumours: list[Tensor] = field(default_factory=list)  # each member's Net0 mask
    agreements: list[float] = field(default_factory=list)
    shown: Tensor | None = None  # one channel of the first cube, for pictures

    @classmethod
    def start(cls, case: Case, settings: Settings, members: int, device: torch.device | str = "cpu") -> "Inference":
        with one_thread():
            return cls(case, settings, members, Scan.of(case, settings.data.scaling, device))

    @property
    def locating(self) -> bool:
        """Whether the cubes are Net0's."""
        return self.phase < build_view(self.settings).phases

    def located(self) -> list[Tensor]:
        """Each Net0's whole-tumour probability on the scan's grid."""
        with one_thread():
            return [cube.placement.to_brain(cube.values[0]).mul_(self.scan.brain) for cube in self.cubes]

    def project(self) -> None:
        """Lay the next phase's cubes."""
        settings = self.settings
        if self.cubes:
            self.tumours = [probability >= settings.net0.threshold for probability in self.located()]
        self.phase += 1
        gamma = settings.net0.gammas[0] if self.locating else settings.omt.predict_gamma
        degrees = min(settings.view.rotation_degrees, MAX_TURN_DEGREES) / 3**0.5
        turns = [] if self.locating or not degrees else _TURN_AXES[: settings.predict.maps - 1]
        view = build_view(settings)
        self.cubes = []
        with one_thread():
            for rotation in [None, *(rotation_by([degrees * sign for sign in axis]) for axis in turns)]:
                # Before any Net0 has spoken, every member shares one cube.
                for number, tumour in enumerate(self.tumours or [None]):
                    placement = view.place(self.scan, tumour, gamma, rotation)
                    image = packed(placement.to_cube(self.scan.image))
                    members = [number] if self.tumours else range(self.members)
                    self.cubes += [Cube(member, placement, image) for member in members]
        if view.magnifies:
            self.shown = self.cubes[0].values[0].float()
