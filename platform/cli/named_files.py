"""The forms of `predict`: [MODEL] DATA OUT, and [MODEL] OUT with an option for each sequence's file."""

from collections.abc import Mapping, Sequence

from typer import BadParameter

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES, sequence_named
from omtseg.models.included import NAME, model_folder

_FORMS = (
    "give MODEL DATA OUT, or DATA OUT for the included model. "
    "One case's files may take the place of DATA, as in --flair FILE --t1ce FILE."
)
# What other tools call the arguments.
_POSITIONAL = {"--model", "-m", "--data", "--input", "-i", "--out", "--output", "-o"}


def split_predict_arguments(
    arguments: Sequence[str], declared: Mapping[str, str | None]
) -> tuple[str | None, str | dict[str, str], str]:
    """MODEL if one is given, DATA or the named files, and OUT.

    A model's sequences may have any name, so the parser leaves options that it does not know among the `arguments`.
    """
    named = {sequence: path for sequence, path in declared.items() if path is not None}
    paths, options = [], {}
    words = iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        if option in _POSITIONAL or (len(word) == 2 and word.startswith("-")):
            raise BadParameter(f"there is no option {option}: {_FORMS}")
        if not word.startswith("--"):
            paths.append(word)
            continue
        sequence, path = sequence_named(option.removeprefix("--")), value if equals else next(words, "")
        if named.setdefault(sequence, path) != path:
            raise BadParameter(f"two files are given for {sequence}. Give one.")
        options[sequence] = option
    if unknown := [option for sequence, option in options.items() if not _is_sequence(sequence, paths)]:
        raise BadParameter(f"there is no option {unknown[0]}, and the model has no such sequence.")
    if not all(named.values()):
        raise BadParameter("each sequence's option needs its file.")
    without_model = 1 if named else 2
    if mistake := _mistake(paths, without_model):
        raise BadParameter(f"{mistake}: {_FORMS}")
    return paths[0] if len(paths) > without_model else None, named or paths[-2], paths[-1]


def _mistake(paths: Sequence[str], without_model: int) -> str | None:
    """What is wrong with the `paths`, of which the command takes `without_model` or one more."""
    if len(paths) not in (without_model, without_model + 1):
        return f"{len(paths)} path(s) are too {'few' if len(paths) < without_model else 'many'}"
    has_model = len(paths) > without_model
    if _is_model(paths[0]):
        return None if has_model else f"{paths[0]} is a model, so a path is missing after it"
    if misplaced := next(filter(_is_model, paths[1:]), None):
        return f"{misplaced} is a model, which must come first"
    if has_model and storage.exists(storage.absolute(paths[0])):
        return f"{paths[0]} stands in MODEL's place, and is not a model: it has no model.json"
    return None


def _is_model(path: str) -> bool:
    """Whether it is a model's folder, or a run's."""
    folder = storage.absolute(path)
    return path == NAME or any(storage.exists(storage.join(folder, name)) for name in ("model.json", "run.json"))


def _is_sequence(name: str, paths: Sequence[str]) -> bool:
    """Whether it is one of BraTS's, or one of the model's, which the first of two `paths` holds."""
    if name in GLIOMA_SEQUENCES or len(paths) != 2:
        return name in GLIOMA_SEQUENCES
    from omtseg.models.saved import read_description

    return _is_model(paths[0]) and name in read_description(model_folder(paths[0])).task.sequences
