"""What discovery finds: each case's files, and the problems that kept others out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from omtseg.config.task import Task


@dataclass(frozen=True)
class Series:
    """One DICOM series, not yet opened. Its paths may hold a patient's name, so they are never shown or stored."""

    name: str  # what messages call it, such as "series 5 of p7_20240131"
    files: tuple[str, ...] = field(repr=False)  # in slice order; paths, or the members of `archive`
    archive: str | None = field(default=None, repr=False)  # the zip that holds them
    shape: tuple[int, int, int] = (0, 0, 0)  # columns, rows and slices

    @property
    def stored_paths(self) -> tuple[str, ...]:
        return (self.archive,) if self.archive else self.files


@dataclass(frozen=True)
class Visit:
    """A case's time point, where a manifest or DICOM's headers state it."""

    name: str = ""  # such as "baseline" or "20240131"


@dataclass(frozen=True)
class CaseFiles:
    """One case, not yet opened."""

    name: str
    scans: dict[str, str] = field(hash=False)  # modality → file
    label: str | None = None
    scheme: Task | None = None  # what the label file's values mean: declared, or implied by the release
    patient: str = ""  # the case's name when nothing says more
    patient_source: str = "case name"  # or "folder", "manifest", or a kind of id such as "BraTS id"
    split: str | None = None  # "train", "validation" or "test", from a manifest
    channels: tuple[str, ...] | None = None  # the volumes of a 4D file, in order
    twins: dict[str, str] = field(default_factory=dict, hash=False)  # a .nii.gz → the .nii beside it, which must agree
    label_problem: str | None = None  # raised only when labels are read
    trust: bool = False  # skip the checks that judge by anatomy
    opened: dict[str, Any] = field(
        default_factory=dict, hash=False
    )  # images that are in memory, by their stand-in path
    series: dict[str, Series] = field(default_factory=dict, hash=False)  # DICOM scans, by their stand-in path
    brain: str | None = None  # the user's own brain mask
    visit: Visit = Visit()

    def __post_init__(self) -> None:
        if not self.patient:
            object.__setattr__(self, "patient", self.name)

    @property
    def scan_paths(self) -> tuple[str, ...]:
        """Each scan file once."""
        return tuple(dict.fromkeys(self.scans.values()))

    @property
    def stored_paths(self) -> tuple[str, ...]:
        """The files that hold the scans. Those of DICOM may bear the patient's name, and are not to be shown."""
        stored = (self.series[path].stored_paths if path in self.series else (path,) for path in self.scan_paths)
        return tuple(dict.fromkeys(path for paths in stored for path in paths if path not in self.opened))

    def among(self, sequences: Iterable[str]) -> tuple[str, ...]:
        """Those of `sequences` that the case has, in their order."""
        return tuple(sequence for sequence in sequences if sequence in self.scans)


@dataclass(frozen=True)
class Problem:
    """Why a case cannot be used. `message` names the file, the cause and the remedy."""

    case: str
    message: str


@dataclass(frozen=True)
class SeriesUse:
    """What a DICOM series was taken for, and why. It holds nothing that names the patient."""

    case: str
    series: str  # its number, by which a manifest chooses it
    description: str
    shape: tuple[int, int, int]
    spacing_mm: tuple[float, float, float] | None
    sequence: str | None  # None if it is not used
    reason: str


@dataclass(frozen=True)
class Found:
    cases: list[CaseFiles]
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)  # about the choice of label files and sequences
    sequences: tuple[str, ...] = ()  # those that were asked for, or else those that the data set has
    series: list[SeriesUse] = field(default_factory=list)  # every series of DICOM input
    left_out: list[str] = field(default_factory=list)  # notes about scans that are in no case and in no problem
