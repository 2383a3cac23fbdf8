"""What a run takes from the model that it fine-tunes."""

from dataclasses import dataclass

from omtseg import storage
from omtseg.config import layers
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.settings import Settings
from omtseg.config.task import Task
from omtseg.data.find.options import ReadOptions
from omtseg.errors import InputError
from omtseg.models.saved import ModelDescription, read_description
from omtseg.runs.configuration import Configuration
from omtseg.runs.folder import PLACEMENT_KEYS, Run

FINE_TUNING_RATE = 0.3  # of the starting model's learning rates
# What a fine-tuned model takes from its start. The first group cannot change, because the weights depend on it.
FIXED_BY_INIT = ("data.scaling", "network.", "view.name", "view.phases", "view.spacing_mm", "net0.regions")
INHERITED = (*FIXED_BY_INIT, "omt.", "view.window", "net0.gammas", "augment.missing")
_FITTED = ("predict.clean_up", "predict.spacing_mm")


@dataclass(frozen=True)
class StartingModel:
    folder: str
    description: ModelDescription


def starting_model(run: Run, init: str, earlier_id: str | None) -> StartingModel:
    if init.rstrip("/") == run.path("model"):
        raise InputError(f"{init} is this run's own model. Fine-tune it into a new RUN folder.")
    model = read_description(init)
    # If that run has trained again since, the model that we began with is among its earlier ones.
    if (
        earlier_id
        and model.id != earlier_id
        and storage.exists(kept := storage.join(storage.parent(init), "models", earlier_id))
    ):
        return StartingModel(kept, read_description(kept))
    return StartingModel(init, model)


def fine_tuning_settings(run: Run, configuration: Configuration, model: ModelDescription) -> Settings:
    """The model's settings with gentler rates. A preset may bring its schedule, but not its preprocessing."""
    own = model.settings
    inherited = {key: value for key, value in layers.flatten(own.model_dump()).items() if key.startswith(INHERITED)}
    inherited["data.modalities"] = None  # not a preset's: `fine_tuning_sequences` chooses them
    inherited["train.learning_rate"] = FINE_TUNING_RATE * own.train.learning_rate
    inherited["net0.learning_rate"] = FINE_TUNING_RATE * own.net0.learning_rate
    # The split, the workers and what was fitted belonged to the earlier study.
    defaults = layers.flatten(Settings().model_dump())
    anew = {key: value for key, value in defaults.items() if key.startswith(("split.", *_FITTED, *PLACEMENT_KEYS))}
    stored = run.settings() if run.record().get("training") else None
    settings = configuration.resolve(stored or layers.apply(own, inherited, anew), over_preset=inherited)
    if fixed := [key for key in layers.differences(own, settings) if key.startswith(FIXED_BY_INIT)]:
        raise InputError(f"Fine-tuning keeps the starting model's {', '.join(fixed)}. Leave that out of the settings.")
    return settings


def fine_tuning_sequences(data: str, reading: ReadOptions, task: Task) -> tuple[str, ...]:
    """The label file's sequences, or else the starting model's, unless the data lack one or declare a further one."""
    if reading.task and reading.task.sequences:
        return reading.task.sequences
    own = reading.find(data, None).sequences
    adds_one = bool(set(own) - {*task.sequences, *GLIOMA_SEQUENCES})
    return own if adds_one or not reading.find(data, task.sequences).cases else task.sequences
