"""Every setting, typed. Lengths are in millimetres, so one model serves any voxel size."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from omtseg.config.limits import MAX_CUBE_SIZE, MESH_ONLY


def _listed(value: Any) -> Any:
    """Accept `1.5` and `flair,t2` where a list is wanted."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


Listed = BeforeValidator(_listed)
Gamma = Annotated[float, Field(ge=0, le=4)]
Gammas = Annotated[tuple[Gamma, ...], Listed, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Modality = Literal["flair", "t1", "t1ce", "t2"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataSettings(Section):
    modalities: Annotated[tuple[Modality, ...], Listed, Field(min_length=1)] = ("flair", "t1", "t1ce", "t2")
    scaling: Literal["zscore", "robust", "minmax", "equalise"] = "zscore"


class SplitSettings(Section):
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.2
    test: Annotated[float, Field(ge=0, lt=1)] = 0.0
    seed: Annotated[int, Field(ge=0)] = 0


class OmtSettings(Section):
    size: Annotated[int, Field(ge=8, le=MAX_CUBE_SIZE)] = 128
    solver: Literal["entropic", "homotopy"] = "entropic"
    gammas: Gammas = (1.0, 1.5, 1.75, 2.0)
    predict_gamma: Gamma = 1.75
    dilation: Annotated[float, Field(ge=0, le=50)] = 5.0
    blur: Annotated[float, Field(ge=0, le=50)] = 5.0
    partitions: Annotated[int, Field(ge=1, le=200)] | None = None
    mesh_mm: Positive | None = None
    refine: bool = True

    @model_validator(mode="after")
    def _mesh_settings_need_a_mesh(self) -> Self:
        if self.solver == "entropic" and not (self.partitions is None and self.mesh_mm is None):
            raise ValueError(f"omt.partitions and omt.mesh_mm {MESH_ONLY} (--set omt.solver=homotopy)")
        return self


class ViewSettings(Section):
    name: str = "omt"
    phases: Literal[1, 2] | None = None  # None: two where the view can magnify a tumour, else one
    copies: Count = 1
    rotation_degrees: Annotated[float, Field(ge=0, le=180)] = 0.0
    window: Annotated[int, Field(ge=8, le=512)] = 96
    spacing_mm: Positive | None = None  # None: the training cases' median
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.5
    foreground: Share = 0.5


class NetworkSettings(Section):
    name: str = "resunet"
    widths: Annotated[tuple[Count, ...], Listed] | None = None
    options: dict[str, Any] = {}
    outputs: Literal["regions", "classes", "separate"] = "regions"


class Schedule(Section):
    """How one network is fitted."""

    epochs: Count = 300
    samples_per_case: Count = 1
    batch: Count = 2
    optimiser: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    learning_rate: Positive = 1e-3
    weight_decay: Amount = 1e-2
    schedule: Literal["cosine", "step", "poly", "constant"] = "cosine"
    frozen_norm: Annotated[float, Field(ge=0, lt=1)] = 0.0
    max_minutes: Positive | None = None


class Net0Settings(Schedule):
    gammas: Gammas = (1.0,)
    loss: dict[str, Amount] = {"dice": 1.0, "cross_entropy": 1.0}
    loss_options: dict[str, dict[str, float]] = {}
    regions: Literal["wt", "all"] = "wt"
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5


class TrainSettings(Schedule):
    warm_start: bool = False
    fresh_views: bool = False
    keep_best: Count = 3
    validations: Count = 20
    seed: Annotated[int, Field(ge=0)] = 0
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    workers: Count = 1
    cpus: Count | None = None  # for each worker; None shares out the cluster
    device: Literal["auto", "cpu", "cuda"] = "auto"


class AugmentSettings(Section):
    orientations: Literal["none", "flips", "all"] = "all"
    intensity: Amount = 0.1
    bias_field: Amount = 0.0
    noise: Amount = 0.0


class PredictSettings(Section):
    checkpoints: Count = 3
    orientations: Annotated[int, Field(ge=1, le=8)] = 5
    maps: Annotated[int, Field(ge=1, le=8)] = 1
    agreement: Share = 0.8
    min_et_mm3: Amount = 0.0
    min_component_mm3: Amount = 0.0


class Settings(Section):
    data: DataSettings = DataSettings()
    split: SplitSettings = SplitSettings()
    view: ViewSettings = ViewSettings()
    omt: OmtSettings = OmtSettings()
    network: NetworkSettings = NetworkSettings()
    loss: dict[str, Amount] = {"dice": 1.0, "cross_entropy": 1.0}
    loss_options: dict[str, dict[str, float]] = {}
    net0: Net0Settings = Net0Settings()
    train: TrainSettings = TrainSettings()
    augment: AugmentSettings = AugmentSettings()
    predict: PredictSettings = PredictSettings()
