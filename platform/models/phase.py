"""`Phase`: one network with its view, loss, schedule and regions. A pipeline is a list of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from omtseg.config.settings import AugmentSettings, NetworkSettings, Precision, PredictSettings, Schedule, Settings
from omtseg.config.task import Task
from omtseg.data.find.files import CaseFiles
from omtseg.data.labels import in_region
from omtseg.data.views import View, build_view
from omtseg.models.channels import Channels, ClassIndices
from omtseg.models.decoding import THRESHOLD, labels_from_regions
from omtseg.models.losses import Loss


@dataclass(frozen=True)
class Sampling:
    """How a phase's inputs are laid in a scan."""

    scaling: str
    gammas: tuple[float, ...]
    predict_gamma: float
    copies: int
    rotation_degrees: float
    false_alarms: float
    fresh_views: bool
    # The probability of the phase before, above which a voxel is magnified. None in the first phase.
    tumour_threshold: float | None


@dataclass(frozen=True, eq=False)
class Phase:
    """Everything that training and prediction need to know about one network.

    Example:
        >>> from omtseg.config.schemes import GLIOMA
        >>> [(phase.name, phase.regions) for phase in phases_of(Settings(), GLIOMA)]
        [('net0', ('WT',)), ('main', ('WT', 'TC', 'ET'))]
    """

    name: Literal["net0", "main"]
    section: str  # of its schedule, in users' keys
    task: Task
    regions: tuple[str, ...]  # those of the task that it predicts
    view: View
    sampling: Sampling
    network: NetworkSettings
    precision: Precision
    loss_weights: Mapping[str, float]
    loss_options: Mapping[str, Mapping[str, float]]
    schedule: Schedule
    augment: AugmentSettings
    seed: int
    warm_start: bool  # from the weights of the phase before
    validations: int
    keep_best: int
    selects_by_validation: bool  # or else it keeps its last weights
    voting: PredictSettings

    @property
    def title(self) -> str:
        return "Net0" if self.name == "net0" else "main"

    @property
    def takes_subsets(self) -> bool:
        """Whether a case may lack some of the task's sequences. None of them then shapes a cube."""
        return self.augment.missing > 0

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the channels that the network's first layer takes."""
        forms = ["{}", *["mirrored {}"] * self.network.mirrored, *["presence of {}"] * self.takes_subsets]
        return tuple(form.format(sequence) for form in forms for sequence in self.task.sequences)

    @property
    def region_classes(self) -> tuple[ClassIndices, ...]:
        return tuple(map(self.task.indices, self.regions))

    @property
    def magnified_channel(self) -> int:
        """Which of the regions' probabilities the next phase magnifies."""
        return self.regions.index(self.task.magnified)

    @property
    def channels(self) -> Channels:
        exclusive = self.network.outputs == "classes"
        if exclusive and self.regions == self.task.region_names:
            tissues = tuple(kind.tissue for kind in self.task.classes)
            return Channels(tissues, tuple((index,) for index in range(1, len(tissues) + 1)), exclusive=True)
        return Channels(self.regions, self.region_classes, exclusive)

    @property
    def channels_by_part(self) -> list[Channels]:
        """A network is one part with every channel, or paper 1's one part for each region."""
        return self.channels.separately() if self.network.outputs == "separate" else [self.channels]

    def sequences_of(self, files: CaseFiles) -> tuple[str, ...]:
        """Those to read. Reading names any that are needed and missing."""
        return (self.takes_subsets and files.among(self.task.sequences)) or self.task.sequences

    def loss(self) -> Loss:
        return Loss(self.loss_weights, self.loss_options)

    def region_masks(self, probabilities: Tensor, brain: Tensor) -> list[Tensor]:
        """Each region's mask (I, J, K), from the regions' probabilities (R, I, J, K)."""
        if self.regions != self.task.region_names:
            return [brain & (probability >= THRESHOLD) for probability in probabilities]
        labels = labels_from_regions(probabilities, brain, self.task)
        return [in_region(labels, indices) for indices in self.region_classes]


def phases_of(settings: Settings, task: Task) -> list[Phase]:
    """Net0 and then the main network, or the main network alone."""
    view, train, net0 = build_view(settings), settings.train, settings.net0
    sampling = Sampling(
        scaling=settings.data.scaling,
        gammas=settings.omt.gammas,
        predict_gamma=settings.omt.predict_gamma,
        copies=settings.view.copies,
        rotation_degrees=settings.view.rotation_degrees,
        false_alarms=settings.view.false_alarms,
        fresh_views=train.fresh_views,
        tumour_threshold=None,
    )
    main = Phase(
        name="main",
        section="train",
        task=task,
        regions=task.region_names,
        view=view,
        sampling=sampling,
        network=settings.network,
        precision=train.precision,
        loss_weights=settings.loss,
        loss_options=settings.loss_options,
        schedule=train,
        augment=settings.augment,
        seed=train.seed,
        warm_start=False,
        validations=train.validations,
        keep_best=train.keep_best,
        selects_by_validation=True,
        voting=settings.predict,
    )
    if view.phases == 1:
        return [main]
    first = replace(
        main,
        name="net0",
        section="net0",
        regions=(task.magnified,) if net0.regions == "wt" else task.region_names,
        sampling=replace(sampling, gammas=net0.gammas, predict_gamma=net0.gammas[0]),
        loss_weights=net0.loss,
        loss_options=net0.loss_options,
        schedule=net0,
        keep_best=1,
        selects_by_validation=False,  # it shapes the next phase's samples, which no validation label may reach
        voting=PredictSettings(checkpoints=1, orientations=1, maps=1),
    )
    second = replace(main, sampling=replace(sampling, tumour_threshold=net0.threshold), warm_start=train.warm_start)
    return [first, second]
