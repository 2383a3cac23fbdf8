"""The two forms of `predict`: MODEL DATA OUT, and MODEL OUT with an option for each sequence's file."""

from collections.abc import Mapping, Sequence

from typer import BadParameter

from omtseg.config.sequences import GLIOMA_SEQUENCES, sequence_named


def split_predict_arguments(
    arguments: Sequence[str], declared: Mapping[str, str | None]
) -> tuple[str, str | dict[str, str], str]:
    """MODEL, DATA or the named files, and OUT.

    A model's sequences may have any name, so the parser leaves options that it does not know among the `arguments`.
    """
    named = {sequence: path for sequence, path in declared.items() if path is not None}
    paths, options = [], {}
    words = iter(arguments)
    for word in words:
        if not word.startswith("--"):
            paths.append(word)
            continue
        option, equals, value = word.partition("=")
        sequence, path = sequence_named(option.removeprefix("--")), value if equals else next(words, "")
        if named.setdefault(sequence, path) != path:
            raise BadParameter(f"two files are given for {sequence}. Give one.")
        options[sequence] = option
    if unknown := [option for sequence, option in options.items() if not _is_sequence(sequence, paths)]:
        raise BadParameter(f"there is no option {unknown[0]}, and the model has no such sequence.")
    if not all(named.values()):
        raise BadParameter("each sequence's option needs its file.")
    if len(paths) != (2 if named else 3):
        raise BadParameter("give MODEL DATA OUT, or else MODEL OUT with the files named, as in --flair FILE.")
    return paths[0], named or paths[1], paths[-1]


def _is_sequence(name: str, paths: Sequence[str]) -> bool:
    """Whether it is one of BraTS's, or one of the model's, which the first of two `paths` holds."""
    if name in GLIOMA_SEQUENCES or len(paths) != 2:
        return name in GLIOMA_SEQUENCES
    from omtseg import storage
    from omtseg.models.saved import read_description

    return name in read_description(storage.absolute(paths[0])).task.sequences
