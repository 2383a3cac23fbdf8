"""The methods paragraph of a finished run, from its split, its settings and the epochs that really ran."""

from collections.abc import Mapping, Sequence
from importlib import metadata

from omtseg.config.settings import NetworkSettings, PredictSettings, Settings
from omtseg.config.task import ENHANCING, NECROSIS, Task
from omtseg.models.phase import Phase, phases_of
from omtseg.report.prose import counted, listed
from omtseg.runs.cases.checking import CheckedCase
from omtseg.runs.stages import Fold
from omtseg.runs.study import Study

# A name that these tables lack, such as that of a user's own network, is printed as it is.
_SCALINGS = {
    "zscore": "to zero mean and unit variance",
    "robust": "by its median and its range from the 10th to the 90th percentile",
    "levelled": "by its median and its range from the 10th to the 90th percentile, after removing a steady gradient",
    "minmax": "by its minimum and maximum",
    "equalise": "by histogram equalisation",
}
_NETWORKS = {
    "resunet": "a 3D residual U-Net",
    "res-gated": "a 3D residual U-Net with gated skip connections",
    "dense-2d": "a 2D U-Net with dense blocks",
    "ddb": "a 3D U-Net with dilated dense blocks",
    "segresnet": "MONAI's SegResNet",
    "dynunet": "MONAI's DynUNet",
}
_OUTPUTS = {
    "regions": "a sigmoid output for each region",
    "classes": "a softmax over the classes",
    "separate": "a separate copy for each region",
}
_OPTIMISERS = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD", "muon": "Muon for the kernels and AdamW for the rest"}
_SCHEDULES = {"cosine": "warm-up and cosine decay", "step": "step decay", "poly": "polynomial decay"}
_LOSSES = {
    "dice": "Dice",
    "cross_entropy": "cross-entropy",
    "tversky": "Tversky",
    "generalised_dice": "generalised Dice",
}
_ORIENTATIONS = {"all": "mirroring and exchanging the axes", "flips": "mirroring"}
_AUGMENTATIONS = {
    "rotation_degrees": "rotations of up to {:g}°",
    "intensity": "a random gain and offset for each sequence (spread {:g})",
    "bias_field": "smooth bias fields (spread {:g})",
    "noise": "added noise (spread up to {:g})",
    "contrast": "changes in the contrast of bright tissue (spread {:g})",
    "thick_slices": "simulated thick slices ({:.0%} of samples)",
    "missing": "hiding sequences ({:.0%} of samples)",
    "false_alarms": "magnifying a random place ({:.0%} of the maps)",
}


def training_methods(study: Study, settings: Settings, folds: Sequence[Fold]) -> str:
    phases = phases_of(settings, study.task_for(settings))
    is_validated = any(study.validation(fold.number) for fold in folds)
    sentences = [
        _data(study, phases[-1]),
        *_scans(study, phases[-1].task),
        f"Each sequence was scaled within the brain {_SCALINGS.get(settings.data.scaling, settings.data.scaling)}.",
        *_view(settings, phases),
        _network(settings.network, len(phases)),
        _start(study, phases),
        *(_fitting(phases, at, [fold.stages[at].history[-1]["epoch"] for fold in folds]) for at in range(len(phases))),
        _augmentation(settings),
        _prediction(study, phases[-1], folds, is_validated=is_validated),
        *_clean_up(settings.predict, phases[-1].task),
        "Each region's rule for removing pieces was chosen on the validation cases."
        * (settings.predict.fit and is_validated),
    ]
    return " ".join(filter(None, sentences))


def chose_starting_model(study: Study, cases: Sequence[CheckedCase]) -> list[str]:
    """The cases on which the model that is fine-tuned was validated. They cannot test its successor."""
    validated = set(study.init.description.training.validation_fingerprints if study.init else ())
    return [case.files.name for case in cases if not validated.isdisjoint(case.summary.fingerprints)]


def _data(study: Study, phase: Phase) -> str:
    def described(names: Sequence[str]) -> str:
        patients = len({study.entries[name].files.patient for name in names})
        return counted(len(names), "case") + f" of {counted(patients, 'patient')}" * (patients < len(names))

    splits, task = study.splits, phase.task
    if splits.folds:
        parts = [f"{described(splits.train())} were used for {splits.folds}-fold cross-validation"]
    else:
        parts = [f"{described(splits.train())} were used for training"]
        parts += [f"{described(names)} for validation" for names in [splits.validation()] if names]
    parts += [f"{described(splits.test)} for testing only"] if splits.test else []
    version = "".join(f" {found.version}" for found in metadata.distributions(name="omtseg"))
    unprepared = len({case for case, _, _ in study.unprepared})
    return (
        f"A model was trained with omtseg{version} to segment {listed(task.region_names)} in "
        f"{listed([sequence.upper() for sequence in task.sequences])} scans. The data were split by patient: "
        f"{listed(parts)}." + f" Cases that could not be prepared ({unprepared}) were left out." * bool(unprepared)
    )


def _scans(study: Study, task: Task) -> list[str]:
    """What was missing from the cases, and what was done to raw ones."""
    cases = study.entries.values()
    steps = [case.summary.preparation or "" for case in cases]
    counts = {
        "at least one sequence was missing": sum(case.files.among(task.sequences) != task.sequences for case in cases),
        "the sequences were registered rigidly and resampled to one grid": sum(map(bool, steps)),
        "the brain was extracted with deepbet": sum("brain found" in done for done in steps),
    }
    return [f"In {counted(count, 'case')}, {words}." for words, count in counts.items() if count]


def _view(settings: Settings, phases: Sequence[Phase]) -> list[str]:
    view, omt = settings.view, settings.omt
    if view.name in ("patches", "slices"):
        shape = f"patches of {view.window}³ voxels" if view.name == "patches" else f"slices of {view.window}² voxels"
        sentences = [f"The scans were resampled to {view.spacing_mm:g} mm, and training drew {shape}."]
    elif view.name == "omt":
        solver = "the homotopy method on a mesh" if omt.solver == "homotopy" else "entropic regularisation"
        sentences = [
            f"Each brain was mapped onto a cube of {omt.size}³ voxels by optimal mass transport (Lin et al., 2022), "
            f"solved with {solver}."
        ]
    else:
        sentences = [f"The box around each brain was resized to a cube of {omt.size}³ voxels."]
    if len(phases) > 1:
        sentences.append(
            f"A first network located {phases[0].task.magnified}, and the main network segmented a second cube that "
            f"magnified this region with a margin of {omt.dilation:g} mm."
        )
    if view.name == "omt":
        gammas = listed([f"{gamma:g}" for gamma in sorted(omt.gammas)])
        sentences.append(
            f"The parameter γ, which sets how strongly the map magnifies, was {gammas} in the main network's training, "
            f"and {omt.predict_gamma:g} in prediction."
        )
    return sentences


def _network(network: NetworkSettings, count: int) -> str:
    features = [f"{listed(list(map(str, network.widths)))} channels at its levels"] if network.widths else []
    features += [_OUTPUTS[network.outputs], *(f"{key} = {value}" for key, value in network.options.items())]
    mirrored = " Each sequence's mirror image across the brain's midline was a further input." * network.mirrored
    name = _NETWORKS.get(network.name, network.name)
    return f"{'Each' if count > 1 else 'The'} network was {name}, with {', and '.join(features)}.{mirrored}"


def _start(study: Study, phases: Sequence[Phase]) -> str:
    if not study.init:
        return "The main network started from the first one's weights." if phases[-1].warm_start else ""
    text = f"Training started from the weights of the model {study.init.description.id}."
    folds = [None, *range(study.splits.folds)]
    seen = sum(len(study.splits.validation(fold)) - len(study.validation(fold)) for fold in folds)
    if seen := seen + len(study.splits.test) - len(study.test()):
        text += f" Held-out cases on which that model had been trained ({seen}) were not scored."
    if chose := len(chose_starting_model(study, study.test())):
        text += f" Test cases on which it had been validated ({chose}) were counted as validation cases."
    return text


def _fitting(phases: Sequence[Phase], at: int, epochs_by_fold: Sequence[float]) -> str:
    phase, schedule = phases[at], phases[at].schedule
    name = "The network" if len(phases) == 1 else f"The {'main' if at else 'first'} network"
    fewest, most = (f"{round(epochs, 2):g}" for epochs in (min(epochs_by_fold), max(epochs_by_fold)))
    epochs = f"{most} epoch{'s' * (most != '1')}" if fewest == most else f"{fewest} to {most} epochs, by fold"
    if schedule.max_minutes and min(epochs_by_fold) < schedule.epochs:
        epochs += f" (a limit of {schedule.max_minutes:g} min shortened the schedule from {schedule.epochs})"
    terms = [
        f"{weight:g} × " * (weight != 1) + _LOSSES.get(term, term) + _options(phase.loss_options.get(term, {}))
        for term, weight in phase.loss_weights.items()
        if weight
    ]
    details = [
        f"learning rate {schedule.learning_rate:g}",
        *([_SCHEDULES[schedule.schedule]] if schedule.schedule in _SCHEDULES else []),
        f"weight decay {schedule.weight_decay:g}",
    ]
    copies = f" In {schedule.second_lesions:.0%} of its samples, a small copy of the tumour was placed elsewhere."
    return (
        f"{name} was trained for {epochs}, drawing {counted(schedule.samples_per_case, 'sample')} per case and epoch "
        f"in batches of {schedule.batch}, on the loss {' + '.join(terms)}, with {_OPTIMISERS[schedule.optimiser]} "
        f"({', '.join(details)}).{copies if schedule.second_lesions else ''}"
    )


def _options(options: Mapping[str, float]) -> str:
    words = ["per case" if key == "per_case" else f"{key} {value:g}" for key, value in options.items() if value]
    return f" ({', '.join(words)})" if words else ""


def _augmentation(settings: Settings) -> str:
    amounts = settings.augment.model_dump()
    kinds = [_ORIENTATIONS[name] for name in [amounts.pop("orientations")] if name in _ORIENTATIONS]
    amounts |= settings.view.model_dump(include=set(_AUGMENTATIONS))
    kinds += [_AUGMENTATIONS.get(key, f"{key} ({{}})").format(amount) for key, amount in amounts.items() if amount]
    return f"Samples were augmented by {listed(kinds)}." if kinds else "Samples were not augmented."


def _prediction(study: Study, phase: Phase, folds: Sequence[Fold], *, is_validated: bool) -> str:
    voting = phase.voting
    count = min(voting.checkpoints, len(folds[0].member()[-1]))
    checkpoints = f"{count} checkpoints" if count > 1 else "checkpoint"
    text = "Prediction used the " + (
        f"{checkpoints} with the best validation Dice" if is_validated else f"last {checkpoints}"
    )
    text += f", in {voting.orientations} orientations" if voting.orientations > 1 else ""
    text += f", on {voting.maps} differently turned maps" if voting.maps > 1 and phase.sampling.rotation_degrees else ""
    if count * voting.orientations > 1:
        text += f", and averaged the outputs whose Dice with the first was at least {voting.agreement:g}"
    if len(folds) > 1:
        text += ". Each validation case was segmented by the networks of the fold that held it out"
        text += ", and each test case by the average of all folds" if study.test() else ""
    if voting.spacing_mm:
        text += f". Scans much finer than {voting.spacing_mm:g} mm were averaged to about that size for the networks"
    return f"{text}."


def _clean_up(predict: PredictSettings, task: Task) -> list[str]:
    """In the order in which the rules act."""
    sentences = []
    if least := predict.min_component_mm3:
        sentences.append(f"Pieces of tumour smaller than {least:g} mm³ were removed, except the largest.")
    for region in (region for region in task.region_names if region in predict.clean_up):
        rule = predict.clean_up[region]
        limits = [f"was smaller than {rule.min_mm3:g} mm³"] if rule.min_mm3 else []
        limits += [f"had a mean probability below {rule.min_confidence:g}"] if rule.min_confidence else []
        removed = [f"a piece other than the largest was removed if it {' or '.join(limits)}"] if limits else []
        if least := rule.largest_confidence:
            removed.append(f"the largest piece was removed if its mean probability was below {least:g}")
        sentences += [f"In {region}, {', and '.join(removed)}."] if removed else []
    if (least := predict.min_et_mm3) and all(map(task.index_of_tissue, (ENHANCING, NECROSIS))):
        sentences.append(f"Enhancing tumour of less than {least:g} mm³ in all was relabelled as non-enhancing core.")
    return sentences
