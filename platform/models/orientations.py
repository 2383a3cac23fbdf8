"""The orientations in which a network is shown a cube when it votes."""

from typing import NamedTuple

from torch import Tensor

from omtseg.errors import InputError


class Orientation(NamedTuple):
    """Mirror some axes of (C, A, B, D), then perhaps swap the two axial ones."""

    mirrored: tuple[int, ...] = ()
    swapped: bool = False

    def apply(self, volume: Tensor) -> Tensor:
        volume = volume.flip(self.mirrored) if self.mirrored else volume
        return volume.transpose(1, 2) if self.swapped else volume

    def undo(self, volume: Tensor) -> Tensor:
        volume = volume.transpose(1, 2) if self.swapped else volume
        return volume.flip(self.mirrored) if self.mirrored else volume


# Paper 1's five come first: as it is, mirrored left to right, a quarter turn, the other mirror, mirrored and turned.
_TURNS = [
    ((), False),
    ((1,), False),
    ((2,), True),
    ((2,), False),
    ((1, 2), True),
    ((3,), False),
    ((1, 3), True),
    ((1, 2, 3), False),
]
_MIRRORS = [(), (1,), (2,), (1, 2), (3,), (1, 3), (2, 3), (1, 2, 3)]


def voting_orientations(trained_with: str, count: int, spatial_dims: int) -> list[Orientation]:
    """The first `count` orientations among those that training showed the network."""
    known = {
        "all": [Orientation(*turn) for turn in _TURNS],
        "flips": [Orientation(axes) for axes in _MIRRORS],
        "none": [Orientation()],
    }[trained_with]
    known = [orientation for orientation in known if spatial_dims == 3 or 3 not in orientation.mirrored]
    if count > len(known):
        raise InputError(
            f"predict.orientations is {count}, but with augment.orientations={trained_with} this network learns only "
            f"{len(known)}. Lower it, or train with more."
        )
    return known[:count]
