"""What a search for cases was asked for, and which sequences it reads when it was asked for none."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from omtseg.config.schemes import is_glioma
from omtseg.config.sequences import GLIOMA_SEQUENCES, sequence_order
from omtseg.config.task import Task
from omtseg.data.find import names


@dataclass(frozen=True)
class Request:
    task: Task | None = None  # from --labels
    channels: tuple[str, ...] | None = None
    modalities: tuple[str, ...] = ()
    trust: bool = False
    partial: bool = False  # whether one of the sequences is enough for a case

    @property
    def sequences(self) -> tuple[str, ...]:
        """Those that were asked for, in order. Empty if they are left to the data set."""
        return self.modalities or (self.task.sequences if self.task else ())

    @property
    def mentioned(self) -> set[str]:
        return {*self.modalities, *(self.channels or ()), *(self.task.sequences if self.task else ())}


@dataclass(frozen=True)
class CaseContents:
    """What the names and descriptions of one case's files say."""

    sequences: Collection[str]  # those that it has files for
    channels: tuple[str, ...] | None  # as --channels or its dataset.json declares them
    scheme: Task | None


@dataclass(frozen=True)
class ChosenSequences:
    names: tuple[str, ...]
    available: tuple[str, ...]  # in any of the cases
    notes: tuple[str, ...] = ()

    def lacking(self, held: Collection[str], *, partial: bool) -> list[str]:
        """The sequences for want of which a case with those `held` is refused."""
        missing = [name for name in self.names if name not in held]
        return [] if partial and len(missing) < len(self.names) else missing

    def remedy(self, missing: Collection[str]) -> str:
        """A sentence for a case that lacks the sequences `missing`, if no other case has one of them either."""
        nowhere = [name for name in missing if name not in self.available]
        if not nowhere:
            return ""
        listed = ",".join(self.available) or "adc,swi"
        return (
            f" No case has {' or '.join(nowhere)}. To train on other sequences, name them as in "
            f"--set data.modalities=[{listed}] (--modalities {listed} for check), or in a file for --labels."
        )


def choose_sequences(request: Request, cases: Sequence[CaseContents]) -> ChosenSequences:
    """Those asked for; or else those declared, the four for a glioma, and for another task those of them found."""
    available = _ordered({name for case in cases for name in case.sequences})
    if request.sequences:
        return ChosenSequences(request.sequences, available)
    chosen = {name for case in cases for name in case.channels or ()}
    undeclared = [case for case in cases if not case.channels]
    schemes = {case.scheme for case in undeclared if case.scheme}
    if any(map(is_glioma, schemes)) or not (schemes or chosen):
        chosen.update(GLIOMA_SEQUENCES)
    elif schemes:
        chosen.update(name for case in undeclared for name in case.sequences if name in GLIOMA_SEQUENCES)
    ordered = _ordered(chosen) or GLIOMA_SEQUENCES
    if ordered == GLIOMA_SEQUENCES:
        return ChosenSequences(ordered, available)
    note = (
        f"The data set's sequences are taken to be {', '.join(ordered)}. To read others, list them in "
        "--set data.modalities=[...] (--modalities for check), or in a file for --labels."
    )
    return ChosenSequences(ordered, available, (note,))


def _ordered(sequences: set[str]) -> tuple[str, ...]:
    return tuple(sorted(sequences - {names.SKIPPED}, key=sequence_order))
