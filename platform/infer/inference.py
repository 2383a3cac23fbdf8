"""One case on its way through the phases.

For each phase, `project` lays the cubes and `forward` fills in their probabilities, all on the scan's device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from omtseg.data.case import Case
from omtseg.data.midline import reflection_of
from omtseg.data.scan import Scan, block_shares, finer_weights, packed
from omtseg.data.views import Placement
from omtseg.data.views.affine import rotation_by
from omtseg.infer.voting import vote
from omtseg.models.assembly import Network
from omtseg.models.devices import one_thread
from omtseg.models.orientations import voting_orientations
from omtseg.models.phase import Phase
from omtseg.omt.grids import apply_axes

# The axes about which further maps are turned, so that the cube's stretched corners fall somewhere new.
_TURN_AXES = [(1, 1, 1), (-1, 1, -1), (1, -1, -1), (-1, -1, 1), (-1, -1, -1), (1, -1, 1), (-1, 1, 1)]
MAX_TURN_DEGREES = 45.0
LEAST_COVERED_SHARE = 0.9


@dataclass(eq=False)
class Cube:
    member: int
    placement: Placement
    values: Tensor  # the image (C, ...) and then the probabilities (R, ...)


@dataclass(eq=False)
class Inference:
    phases: Sequence[Phase]
    members: int
    scan: Scan
    brain: Tensor  # on the grid of the case
    steps: tuple[int, ...]  # how many of the case's voxels lie along each side of one of the scan's
    cubes: list[Cube] = field(default_factory=list)
    phase_number: int = -1  # of the cubes
    tumours: list[Tensor] = field(default_factory=list)  # each member's mask from the phase before
    agreements: list[float] = field(default_factory=list)
    shown: Tensor | None = None  # one channel of the first cube, for pictures

    @classmethod
    def start(
        cls,
        case: Case,
        phases: Sequence[Phase],
        members: int,
        device: torch.device | str = "cpu",
        *,
        fine: bool = False,
    ) -> "Inference":
        """With `fine`, the scan stays on the case's grid, whatever `predict.spacing_mm` is."""
        raw, brain = torch.from_numpy(case.image).to(device), torch.from_numpy(case.brain).to(device)
        return cls.of_tensors(raw, brain, case, phases, members, fine=fine)

    @classmethod
    def of_tensors(
        cls, raw: Tensor, brain: Tensor, case: Case, phases: Sequence[Phase], members: int, *, fine: bool = False
    ) -> "Inference":
        """From the case's image and brain, which are already on a device."""
        phase = phases[-1]
        trained_mm = 0.0 if fine else phase.voting.spacing_mm or 0.0
        steps = tuple(max(1, int(trained_mm / side + 0.25)) for side in case.spacing_mm)
        i, j, k = (side * step for side, step in zip(case.spacing_mm, steps, strict=True))
        with one_thread():
            blocks = brain
            if max(steps) > 1:
                raw, blocks = torch.stack([block_shares(each, steps) for each in raw]), block_shares(brain, steps) > 0
            subset_of = phase.task.sequences if phase.takes_subsets else None
            scan = Scan.of_tensors(raw, blocks, case.modalities, (i, j, k), phase.sampling.scaling, subset_of)
            if phase.network.mirrored:
                scan.reflection = reflection_of(scan.brain, scan.spacing_mm)
        return cls(phases, members, scan, brain, steps)

    def on_scan_grid(self, labels: Tensor) -> Tensor:
        return labels[*(slice(None, None, step) for step in self.steps)]

    def sequences_over(self, tumour: Tensor) -> list[str]:
        """Those that the case has, and whose field of view holds most of `tumour`, a mask on the case's grid."""
        sequences, inside = self.phases[-1].task.sequences, self.on_scan_grid(tumour)
        if self.scan.present is None:
            return list(sequences)
        seen = (self.scan.image[:, inside] != 0).sum(1) >= LEAST_COVERED_SHARE * inside.sum()
        return [name for name, *shows in zip(sequences, self.scan.present, seen.tolist(), strict=True) if all(shows)]

    def on_case_grid(self, probabilities: Tensor) -> Tensor:
        """(R, I, J, K) on the grid of the case and zero outside its brain, from those on the scan's. May reuse them."""
        if max(self.steps) > 1:
            sides = zip(self.brain.shape, self.steps, strict=True)
            weights = [finer_weights(length, step, self.brain.device) for length, step in sides]
            probabilities = torch.stack([apply_axes(region, weights) for region in probabilities])
        return probabilities.mul_(self.brain)

    def project(self) -> None:
        """Lay the next phase's cubes."""
        phase = self.phases[self.phase_number + 1]
        sampling, view = phase.sampling, phase.view
        if sampling.tumour_threshold is not None:
            self.tumours = [probability >= sampling.tumour_threshold for probability in self._located()]
        self.phase_number += 1
        degrees = min(sampling.rotation_degrees, MAX_TURN_DEGREES) / 3**0.5
        turns = _TURN_AXES[: phase.voting.maps - 1] if degrees else []
        self.cubes = []
        with one_thread():
            for rotation in [None, *(rotation_by([degrees * sign for sign in axis]) for axis in turns)]:
                # In the first phase, every member shares one cube.
                for number, tumour in enumerate(self.tumours or [None]):
                    placement = view.place(self.scan, tumour, sampling.predict_gamma, rotation)
                    image = packed(placement.to_cube(self.scan.shown))
                    members = [number] if self.tumours else range(self.members)
                    self.cubes += [Cube(member, placement, image) for member in members]
        if view.magnifies:
            self.shown = (
                self.cubes[0]
                .values[(self.scan.present or (True,)).index(True)]
                .clone(memory_format=torch.contiguous_format)
            )

    def forward(self, networks: Sequence[Sequence[Network]]) -> None:
        """Replace each cube's image with the vote of its member's `networks`.

        Before the last phase, only the region to magnify is kept.
        """
        phase = self.phases[self.phase_number]
        view, is_last = phase.view, phase is self.phases[-1]
        orientations = voting_orientations(phase.augment.orientations, phase.voting.orientations, view.spatial_dims)
        for cube in self.cubes:
            image = cube.values.to(next(networks[cube.member][0].parameters()).device)
            voters = (
                orientation.undo(view.infer(network.probabilities, orientation.apply(image), network.stride))
                for network in networks[cube.member]
                for orientation in orientations
            )
            if not is_last:
                voters = (voter[phase.magnified_channel, None] for voter in voters)
            probabilities, agreements = vote(voters, phase.voting.agreement)
            cube.values = probabilities.to(cube.values.device)
            self.agreements += agreements

    def locate(self, network: Network) -> Tensor:
        """Run the first of two phases alone, and return the probability (I, J, K) of the region to magnify."""
        self.project()
        self.forward([[network]])
        return self._located()[0]

    def locate_by_each(self, network: Network) -> dict[int, Tensor]:
        """After `locate`, what it would give from each sequence alone, by their number, if there are several."""
        present = [number for number, is_present in enumerate(self.scan.present or ()) if is_present]
        if len(present) < 2:
            return {}
        (cube,), located = self.cubes, {}
        with one_thread():
            image = packed(cube.placement.to_cube(self.scan.shown))
        for number in present:
            cube.values, kept = torch.zeros_like(image), slice(number, None, len(self.scan.image))
            cube.values[kept] = image[kept]
            self.forward([[network]])
            located[number] = self._located()[0]
        return located

    def _located(self) -> list[Tensor]:
        with one_thread():
            return [cube.placement.to_brain(cube.values[0]).mul_(self.scan.brain) for cube in self.cubes]
