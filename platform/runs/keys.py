"""The names of a run's stages: hashes of all that a stage depends on, and of nothing else.

Finished runs are found by these names, so what is hashed here may only grow, and only by terms that are left out
wherever the first release had no such thing.
"""

from collections.abc import Sequence
from typing import Any

from omtseg import storage
from omtseg.config.schemes import GLIOMA, task_key
from omtseg.config.settings import Settings
from omtseg.config.stored import hashed_values
from omtseg.models.phase import Phase
from omtseg.runs.folder import PLACEMENT_KEYS
from omtseg.storage.keys import key_of
from omtseg.training.samples import variants

# Raise one only when what exists must not be used: that trains every run again.
_SAMPLES_VERSION = 1
_NETWORK_VERSION = 1


def shards_key(settings: Settings, phases: Sequence[Phase], earlier_weights: str | None, *, validation: bool) -> str:
    """Names the samples of the last of `phases`. `earlier_weights` is the path of the weights of the one before."""
    phase = phases[-1]
    sampling, view = phase.sampling, phase.view
    data = hashed_values(settings)["data"] | {"modalities": phase.task.sequences}
    terms = [_SAMPLES_VERSION, data, view.name, view.identity(earlier_weights is not None)]
    if earlier_weights is not None:
        terms += [storage.name(earlier_weights), sampling.tumour_threshold, phases[-2].sampling.predict_gamma]
    if phase.task.learned()["classes"] != GLIOMA.learned()["classes"]:
        terms.append(phase.task.class_names)
    if phase.takes_subsets or phase.network.mirrored:
        terms.append({"subsets": phase.takes_subsets, "midline": phase.network.mirrored})
    if validation:
        return key_of(*terms, "validation", sampling.predict_gamma)
    if earlier_weights is not None and sampling.false_alarms:
        terms.append({"false alarms": sampling.false_alarms})
    return key_of(*terms, variants(phase), (sampling.rotation_degrees, sampling.fresh_views))


def network_key(
    settings: Settings,
    phase: Phase,
    *,
    shards: Sequence[str],
    training: Sequence[str],
    validation: Sequence[str],
    start: tuple[str, str] | None,
) -> str:
    """Names a trained network, from the keys of its shards and cases, and the file and group that it starts from."""
    values = hashed_values(settings)
    if phase.name == "net0":
        own = [_without(values["net0"], ["threshold"]), phase.seed, phase.precision]
    else:
        placement = [key.removeprefix("train.") for key in PLACEMENT_KEYS]
        own = [_without(values["train"], placement), values["loss"], values["loss_options"]]
    task = task_key(phase.task)
    return key_of(
        _NETWORK_VERSION,
        phase.name == "net0",
        own,
        [*shards, values["network"], values["augment"]],
        [values["view"]["foreground"], values["view"]["overlap"]],
        training,
        validation if phase.selects_by_validation else [],
        start and (storage.name(start[0]), start[1]),
        *([task] if task else []),
    )


def _without(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
