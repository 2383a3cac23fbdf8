"""Every setting, with its type, default and meaning. Lengths are in millimetres, so one model serves any voxel size.

A new setting also needs a line in `stored.ADDED`, and a row in docs/settings.md.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from omtseg.config.limits import MAX_CUBE_SIZE, MESH_ONLY
from omtseg.config.sequences import sequence_named


def _listed(value: Any) -> Any:
    """Accept `1.5` and `flair,t2` where a list is wanted."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _distinct(sequences: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(sequences)) < len(sequences):
        raise ValueError("data.modalities names a sequence twice.")
    return sequences


def setting(default: Any, description: str) -> Any:
    return Field(default, description=description)


Listed = BeforeValidator(_listed)
Gamma = Annotated[float, Field(ge=0, le=4)]
Gammas = Annotated[tuple[Gamma, ...], Listed, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Millimetres = Annotated[float, Field(ge=0, le=50)]
Voters = Annotated[int, Field(ge=1, le=8)]
SequenceName = Annotated[str, Field(min_length=1, max_length=80), AfterValidator(sequence_named)]
Sequences = Annotated[tuple[SequenceName, ...], Listed, Field(min_length=1), AfterValidator(_distinct)]
Precision = Literal["auto", "float32", "bfloat16", "float16"]

_LOSS = {"dice": 1.0, "cross_entropy": 1.0}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataSettings(Section):
    modalities: Sequences | None = setting(
        None,
        "The sequences, of any name. Unset, they are the data's. Densities follow FLAIR, else T2, else the first",
    )
    scaling: Literal["zscore", "robust", "levelled", "minmax", "equalise"] = setting(
        "zscore",
        "Inside the brain: `zscore`, `robust` (median and the 10–90% range), `levelled` (`robust`, once a steady rise "
        "across the head is removed), `minmax` or `equalise`",
    )


class SplitSettings(Section):
    validation: ShareBelowOne = setting(0.2, "The expected share of the patients that validate")
    test: ShareBelowOne = setting(0.0, "The expected share of the patients that are locked away for testing")
    seed: Seed = setting(0, "Seeds the split")


class OmtSettings(Section):
    size: Annotated[int, Field(ge=8, le=MAX_CUBE_SIZE)] = setting(
        128, f"The cube's side, for `resize` too. At most {MAX_CUBE_SIZE}, and a multiple of the network's stride"
    )
    solver: Literal["entropic", "homotopy"] = setting("entropic", "`entropic`, or the paper's mesh method `homotopy`")
    gammas: Gammas = setting(
        (1.0, 1.5, 1.75, 2.0), "How strongly the main network's training cubes magnify the tumour: each γ, from 0 to 4"
    )
    predict_gamma: Gamma = setting(1.75, "The main network's γ in validation and prediction")
    dilation: Millimetres = setting(5.0, "The margin around Net0's tumour that is magnified with it (the paper's m)")
    blur: Millimetres = setting(5.0, "The side of the box that blurs the density")
    partitions: Annotated[int, Field(ge=1, le=200)] | None = setting(None, "Homotopy only: its number of steps, p")
    mesh_mm: Positive | None = setting(None, "Homotopy only: the side of its mesh's cells")
    refine: bool = setting(True, "Homotopy only: whether the second phase refines the mesh around the tumour")

    @model_validator(mode="after")
    def _mesh_settings_need_a_mesh(self) -> Self:
        if self.solver == "entropic" and not (self.partitions is None and self.mesh_mm is None):
            raise ValueError(f"omt.partitions and omt.mesh_mm {MESH_ONLY} (--set omt.solver=homotopy)")
        return self


class ViewSettings(Section):
    name: str = setting("omt", "How a scan is shown to the network: `omt`, `resize`, `patches` or `slices`")
    phases: Literal[1, 2] | None = setting(None, "1 or 2. Unset, it is 2 for `omt` and `resize`, which can magnify")
    copies: Count = setting(1, "Stored maps for each γ, each with its own pose and its own errors in Net0's mask")
    rotation_degrees: Annotated[float, Field(ge=0, le=180)] = setting(
        0.0, "The most that a brain is turned before it is mapped"
    )
    false_alarms: Share = setting(0.0, "The share of stored maps that also magnify a random place, as Net0's errors do")
    window: Annotated[int, Field(ge=8, le=512)] = setting(96, "The side of a patch or a training slice")
    spacing_mm: Positive | None = setting(
        None, "The spacing of `patches` and `slices`. Unset, it is the training cases' median"
    )
    overlap: Annotated[float, Field(ge=0, le=0.9)] = setting(0.5, "The share by which sliding windows overlap")
    foreground: Share = setting(0.5, "The share of patches or slices that are made to hold tumour")


class NetworkSettings(Section):
    name: str = setting(
        "resunet", "`resunet`, `res-gated`, `dense-2d`, `ddb`, `segresnet`, `dynunet`, or your own as `module:Class`"
    )
    widths: Annotated[tuple[Count, ...], Listed] | None = setting(
        None, "Channels at each level. Unset, they are the network's own"
    )
    options: dict[str, Any] = setting({}, "The class's other arguments")
    mirrored: bool = setting(False, "Also show the network each sequence mirrored across the brain's midline")
    outputs: Literal["regions", "classes", "separate"] = setting(
        "regions", "`regions` (a sigmoid for each), `classes` (a softmax) or `separate` (a network for each region)"
    )


class Schedule(Section):
    """How one network is fitted."""

    epochs: Count = setting(300, "Passes over the training cases")
    samples_per_case: Count = setting(1, "The cubes, patches or slices of each case that an epoch draws")
    batch: Count = setting(2, "Samples in a step, over all workers together")
    optimiser: Literal["adamw", "adam", "sgd", "muon"] = setting(
        "adamw", "`adamw`, `adam`, `sgd`, or `muon` for the convolution kernels with AdamW for the rest"
    )
    learning_rate: Positive = setting(1e-3, "The highest rate of the schedule")
    weight_decay: Amount = setting(1e-2, "The optimiser's weight decay")
    schedule: Literal["cosine", "step", "poly", "constant"] = setting(
        "cosine", "`cosine` with a warm-up, `step` (× 0.95 every 10 epochs), `poly` or `constant`"
    )
    frozen_norm: ShareBelowOne = setting(
        0.0, "The last share of the epochs, in which batch norm uses its stored statistics"
    )
    second_lesions: Share = setting(0.0, "The share of samples that get a small copy of their tumour elsewhere")
    max_minutes: Positive | None = setting(
        None, "Shortens the schedule to fit. Setting the epochs lifts a preset's limit"
    )


class Net0Settings(Schedule):
    gammas: Gammas = setting((1.0,), "Net0's γ in training. It predicts with the first")
    loss: dict[str, Amount] = setting(_LOSS, "As `loss`, for Net0")
    loss_options: dict[str, dict[str, float]] = setting({}, "As `loss_options`, for Net0")
    regions: Literal["wt", "all"] = setting(
        "wt", "`wt` for the magnified region alone, or `all`, which makes Net0 a better start for the main network"
    )
    threshold: Annotated[float, Field(gt=0, lt=1)] = setting(
        0.5, "The probability above which Net0's tumour is magnified"
    )


class TrainSettings(Schedule):
    warm_start: bool = setting(False, "Start the main network from Net0's weights")
    fresh_views: bool = setting(False, "Store no maps, and make a new one for every sample, which slows each step")
    keep_best: Count = setting(3, "How many checkpoints the model keeps")
    validations: Count = setting(20, "How many times a network is validated")
    seed: Seed = setting(0, "Seeds the weights, the order of samples, the augmentation and dropout")
    precision: Precision = setting(
        "auto",
        "`float32`, `bfloat16` or `float16`. `auto` is bfloat16 where native, else float16 on a GPU, else float32",
    )
    compile: bool = setting(True, "On CUDA, compile the network with `torch.compile`, which takes a while at the start")
    workers: Count = setting(1, "How many workers share each batch. A batch that they cannot share is raised")
    cpus: Count | None = setting(None, "The CPUs of each worker. Unset, the cluster is shared out")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "`auto`, `cpu` or `cuda`")
    tracker: Literal["none", "mlflow", "wandb"] = setting(
        "none", "Also send this command's curves to `mlflow` or `wandb`. No run or model remembers it"
    )


class AugmentSettings(Section):
    orientations: Literal["none", "flips", "all"] = setting("all", "`all` (mirrors and axis swaps), `flips` or `none`")
    intensity: Amount = setting(0.1, "The spread of each sequence's gain and offset")
    bias_field: Amount = setting(0.0, "The spread of that gain and offset from place to place")
    noise: Amount = setting(0.0, "The largest spread of added noise")
    contrast: Amount = setting(0.0, "The spread of how far each sequence's bright tissue stands out")
    thick_slices: Share = setting(0.0, "The share of samples that are averaged into slices of 3 to 7 mm")
    missing: ShareBelowOne = setting(
        0.0, "The share of samples with sequences hidden. Above 0, the model takes any subset of its sequences"
    )


class PieceRule(Section):
    """Which connected pieces of a region stay. A piece's confidence is its mean probability."""

    min_mm3: Amount = 0.0
    min_confidence: Share = 0.0
    largest_confidence: Share = 0.0  # what the largest piece needs, in place of the other two


class PredictSettings(Section):
    checkpoints: Count = setting(3, "How many of the model's checkpoints vote")
    orientations: Voters = setting(5, "In how many orientations each checkpoint sees the cube")
    maps: Voters = setting(1, "Maps to average, each turned differently. It applies only with `view.rotation_degrees`")
    agreement: Share = setting(0.8, "The Dice with the first voter that another needs in order to count")
    min_et_mm3: Amount = setting(
        0.0, "Less enhancing tumour than this becomes non-enhancing core, where the task has both"
    )
    min_component_mm3: Amount = setting(0.0, "Smaller pieces are removed, but never the largest")
    clean_up: dict[str, PieceRule] = setting(
        {}, "By region, the `min_mm3` and `min_confidence` of a piece that stays, and the `largest_confidence`"
    )
    spacing_mm: Positive | None = setting(None, "Finer scans are averaged to about this for the networks")
    subset_cases: Annotated[int, Field(ge=0)] = setting(
        12, "On how many validation cases training scores each subset of the sequences, for the model card"
    )
    fit: bool = setting(False, "Training fills in what `clean_up` and `spacing_mm` leave unset, from the run's cases")


class Settings(Section):
    data: DataSettings = DataSettings()
    split: SplitSettings = SplitSettings()
    view: ViewSettings = ViewSettings()
    omt: OmtSettings = OmtSettings()
    network: NetworkSettings = NetworkSettings()
    loss: dict[str, Amount] = setting(
        _LOSS, "Weights of `dice`, `cross_entropy`, `focal`, `tversky` and `generalised_dice`, as in `loss.dice=2`"
    )
    loss_options: dict[str, dict[str, float]] = setting({}, "Each term's options, as in `loss_options.dice.per_case=1`")
    net0: Net0Settings = Net0Settings()
    train: TrainSettings = TrainSettings()
    augment: AugmentSettings = AugmentSettings()
    predict: PredictSettings = PredictSettings()
