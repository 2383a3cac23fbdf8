"""`Segmenter`: a loaded model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from omtseg import storage
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.data.case import Case, read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.files import CaseFiles
from omtseg.data.views import build_view
from omtseg.errors import InputError
from omtseg.infer.inference import Inference, working_mm
from omtseg.infer.result import Segmentation, finish
from omtseg.infer.voting import vote
from omtseg.models.assembly import Network, loaded
from omtseg.models.devices import pick_device
from omtseg.models.orientations import voting_orientations
from omtseg.models.saved import Member, ModelDescription, read_description, read_members

__all__ = ["Segmentation", "Segmenter", "describe", "find_one_case", "locate"]


class Segmenter:
    """Segments one case at a time, on a CPU or a GPU.

    Example:
        Segmenter.load("run/model").segment("scans/patient-7").save("patient-7.nii.gz")
    """

    def __init__(
        self,
        description: ModelDescription,
        members: Sequence[Member],
        device: str = "auto",
        *,
        trust_code: bool = False,
    ) -> None:
        self.description = description
        self.settings = settings = description.settings
        self.device = pick_device(device)
        options: dict[str, Any] = {"trust_code": trust_code, "device": self.device}
        self.net0s = [loaded(settings, member.net0, net0=True, **options) for member in members if member.net0]
        self.networks = [
            [
                loaded(settings, state, net0=False, **options)
                for state in member.checkpoints[: settings.predict.checkpoints]
            ]
            for member in members
        ]

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        device: str = "auto",
        *,
        overrides: Mapping[str, Any] | None = None,
        trust_code: bool = False,
    ) -> "Segmenter":
        """Load a model folder. `overrides` may change `predict.` settings.

        A model whose network is a user's own class loads only with `trust_code`, because importing it runs code.
        """
        folder = storage.absolute(os.fspath(model))
        description = describe(folder, overrides or {})
        return cls(description, read_members(folder, description), device, trust_code=trust_code)

    def segment(
        self, case: str | os.PathLike[str] | Case, *, labels: str | None = None, channels: Sequence[str] | None = None
    ) -> Segmentation:
        """Segment a case or its folder. `labels` is the mask's scheme, and `channels` the order of numbered scans."""
        work = Inference.start(self._read(case, channels), self.settings, len(self.networks), self.device)
        for _ in range(build_view(self.settings).phases):
            work.project()
            self.forward(work)
        return finish(work, self.description, labels)

    def locate(self, case: str | os.PathLike[str] | Case) -> Tensor:
        """The first Net0's whole-tumour probability, on the grid of the `Case`."""
        if not self.net0s:
            raise InputError("This model has one phase, and so no Net0.")
        return locate(self.net0s[0], Inference.start(self._read(case), self.settings, 1, self.device))

    def forward(self, work: Inference) -> None:
        """Replace the images in `work` with the networks' probabilities."""
        if work.locating:
            _forward_net0(self.net0s, work)
            return
        view, predict = build_view(self.settings), self.settings.predict
        orientations = voting_orientations(self.settings.augment.orientations, predict.orientations, view.spatial_dims)
        for cube in work.cubes:
            image = cube.values.to(self.device)
            voters = (
                orientation.undo(view.infer(network.probabilities, orientation.apply(image), network.stride))
                for network in self.networks[cube.member]
                for orientation in orientations
            )
            probabilities, agreements = vote(voters, predict.agreement)
            cube.values = probabilities.to(cube.values.device)
            work.agreements += agreements

    def _read(self, case: str | os.PathLike[str] | Case, channels: Sequence[str] | None = None) -> Case:
        modalities = self.settings.data.modalities
        if not isinstance(case, Case):
            files = find_one_case(os.fspath(case), modalities, channels=channels)
            return read_case(files, modalities, working_mm=working_mm(self.settings))
        if case.modalities != modalities:
            raise InputError(f"{case.name} was read as {case.modalities}, and the model needs {modalities}.")
        return case


def describe(folder: str, overrides: Mapping[str, Any]) -> ModelDescription:
    """A model's description, with `predict.` settings changed."""
    description = read_description(folder)
    settings: Settings = layers.apply(description.settings, overrides)
    if fixed := [key for key in layers.differences(description.settings, settings) if not key.startswith("predict.")]:
        raise InputError(f"{', '.join(fixed)} was fixed by training. Only `predict.` settings can change now.")
    voting_orientations(settings.augment.orientations, settings.predict.orientations, build_view(settings).spatial_dims)
    return description.model_copy(update={"settings": settings})


def locate(net0: Network, work: Inference) -> Tensor:
    """Run phase I alone, and return Net0's whole-tumour probability."""
    work.project()
    _forward_net0([net0], work)
    return work.located()[0]


def _forward_net0(net0s: Sequence[Network], work: Inference) -> None:
    view = build_view(work.settings)
    for cube in work.cubes:
        net0 = net0s[cube.member]
        image = cube.values.to(next(net0.parameters()).device)
        cube.values = view.infer(net0.probabilities, image, net0.stride)[:1].to(cube.values.device)


def find_one_case(path: str, modalities: Sequence[str], **options: Any) -> CaseFiles:
    found = find_cases(path, modalities=modalities, **options)
    if found.problems:
        raise InputError(" ".join(problem.message for problem in found.problems))
    if len(found.cases) != 1:
        raise InputError(f"{path} holds {len(found.cases)} cases. Give one case's folder.")
    return found.cases[0]
