"""`Segmenter`: a loaded model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from omtseg.config import layers
from omtseg.config.task import Task
from omtseg.data.case import Case, read_case
from omtseg.data.find.options import ReadOptions
from omtseg.errors import InputError
from omtseg.infer.inference import Inference
from omtseg.infer.inputs import NamedScans, find_one_case, named_case
from omtseg.infer.result import Segmentation, finish, written_task
from omtseg.models.assembly import check_clean_up, loaded
from omtseg.models.devices import pick_device
from omtseg.models.included import model_folder
from omtseg.models.networks import require_trusted
from omtseg.models.orientations import voting_orientations
from omtseg.models.saved import Member, ModelDescription, read_description, read_members

__all__ = ["Segmentation", "Segmenter", "describe"]

CaseInput = str | os.PathLike[str] | NamedScans | Case


class Segmenter:
    """Segments one case at a time, on a CPU or a GPU. `task` says what it segments, and from which sequences.

    Example:
        segmenter = Segmenter.load("run/model")
        segmenter.segment("scans/patient-7").save("patient-7.nii.gz")
    """

    def __init__(self, description: ModelDescription, members: Sequence[Member], device: str = "auto") -> None:
        self.description = description
        self.settings, self.task, self.phases = description.settings, description.task, description.phases()
        self.device = pick_device(device)
        # By phase, then by member, then by checkpoint.
        self.networks = [
            [
                [loaded(phase, state, self.device) for state in member[number][: phase.voting.checkpoints]]
                for member in members
            ]
            for number, phase in enumerate(self.phases)
        ]

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        device: str = "auto",
        *,
        overrides: Mapping[str, Any] | None = None,
        trust_code: bool = False,
    ) -> "Segmenter":
        """Load a model folder, or else the included model. `overrides` may change `predict.` settings.

        A model whose network is a user's own class loads only with `trust_code`, because importing it runs code.

        Example:
            Segmenter.load("s3://lab/run/model", "cpu", overrides={"predict.orientations": 1})
        """
        folder = model_folder(None if model is None else os.fspath(model))
        description = describe(folder, overrides or {}, trust_code=trust_code)
        return cls(description, read_members(folder, description), device)

    def segment(
        self,
        case: CaseInput,
        *,
        labels: str | Task | None = None,
        channels: Sequence[str] | None = None,
        trust_names: bool = False,
    ) -> Segmentation:
        """Segment a case: its folder, or a mapping from each sequence to a file or a nibabel image.

        Args:
            labels: the scheme in which the mask is written. By default, the model's.
            channels: the order of a folder's numbered scans.
            trust_names: flag, and do not refuse, scans whose anatomy looks wrong.

        Example:
            result = segmenter.segment({"flair": nibabel.load("a.nii.gz"), "t1ce": "b.nii.gz"})
            result.row["wt_ml"], result.image
        """
        reading = ReadOptions(labels, tuple(channels) if isinstance(channels, list) else channels, trust_names)  # type: ignore[arg-type]
        written = written_task(self.task, reading.task)
        case = self._read(case, reading)
        inference = Inference.start(case, self.phases, self.description.members, self.device)
        self.advance(inference)
        return finish(case, inference, self.description, written)

    def locate(self, case: CaseInput) -> Tensor:
        """The first Net0's probability of the region to magnify, on the grid of the `Case`."""
        if len(self.phases) == 1:
            raise InputError("This model has one phase, and so no Net0.")
        inference = Inference.start(self._read(case, ReadOptions()), self.phases, members=1, device=self.device)
        return inference.on_case_grid(inference.locate(self.networks[0][0][0])[None])[0]

    def advance(self, inference: Inference) -> None:
        """Take `inference` through every phase."""
        for networks in self.networks:
            inference.project()
            inference.forward(networks)

    def _read(self, case: CaseInput, reading: ReadOptions) -> Case:
        sequences, partial = self.task.sequences, self.description.takes_subsets
        if isinstance(case, Case):
            if case.modalities != sequences and not (partial and set(case.modalities) <= set(sequences)):
                raise InputError(f"{case.name} was read as {case.modalities}, and the model needs {sequences}.")
            return case
        if isinstance(case, Mapping):
            files = named_case(case, sequences, trust=reading.trust, partial=partial)
        else:
            files = find_one_case(os.fspath(case), sequences, reading, partial=partial)
        return read_case(files, self.phases[-1].sequences_of(files), working_mm=self.phases[-1].view.working_mm)


def describe(folder: str, overrides: Mapping[str, Any], *, trust_code: bool) -> ModelDescription:
    """A model's description, with `predict.` settings changed. Its network's code may then be imported."""
    description = read_description(folder)
    settings = layers.apply(description.settings, overrides)
    if fixed := [key for key in layers.differences(description.settings, settings) if not key.startswith("predict.")]:
        raise InputError(f"{', '.join(fixed)} was fixed by training. Only `predict.` settings can change now.")
    require_trusted(settings.network.name, trust_code)
    description = description.model_copy(update={"settings": settings})
    check_clean_up(settings, description.task)
    last = description.phases()[-1]
    voting_orientations(last.augment.orientations, last.voting.orientations, last.view.spatial_dims)
    return description
