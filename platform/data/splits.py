"""Training, validation and test splits that are made by patient and never move one.

Cases that share a patient or a fingerprint form a group, and a group goes to one part as a whole. Earlier runs, the
manifest and an imported file each narrow the parts that a group may go to. Within those, a seeded hash decides
who is tested or validated on, and the order in which new groups join the smallest fold.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from scipy.cluster.hierarchy import DisjointSet

from omtseg import storage
from omtseg.data.find.files import CaseFiles
from omtseg.errors import InputError

# A number is the fold that validates on the case. In cross-validation, "train" is trained on by every fold.
Part = Literal["train", "validation", "test"] | int


class Assignment(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    case: str
    patient: str
    fingerprint: str | None
    part: Part
    present: bool = True  # cases that have gone are remembered, so that their patients come back to the same part


class Splits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    folds: int  # 0 for one split into training and validation
    patient_source: str
    assignments: list[Assignment]

    def train(self, fold: int | None = None) -> list[str]:
        """The cases to train on. Without a `fold`, a cross-validation gives every case outside the test split."""
        return self._cases({"train", *range(self.folds)} - {self._checked(fold)})

    def validation(self, fold: int | None = None) -> list[str]:
        return self._cases({"validation", self._checked(fold)})

    @property
    def test(self) -> list[str]:
        return self._cases({"test"})

    def _cases(self, parts: set[object]) -> list[str]:
        return [entry.case for entry in self.assignments if entry.present and entry.part in parts]

    def _checked(self, fold: int | None) -> int | None:
        if fold is not None and not 0 <= fold < self.folds:
            raise InputError(f"There is no fold {fold}: this run has {self.folds} folds, counted from 0.")
        return fold


@dataclass
class _Group:
    allowed: list[Part]
    cases: list[CaseFiles] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    def restrict(self, parts: Sequence[Part], reason: str) -> None:
        self.reasons.append(reason)
        self.allowed = [part for part in self.allowed if part in parts]
        if not self.allowed:
            raise InputError(
                f"One patient or scan would be in two parts of the split: {'; '.join(dict.fromkeys(self.reasons))}. "
                "Put these cases in one part, remove the cases that link them, or start a new run."
                + _guessed_visits(self.cases)
            )

    def draw(self, seed: int, purpose: str) -> float:
        """A number in [0, 1) that depends on nothing but the seed and the patient."""
        key = repr((seed, purpose, min(case.patient for case in self.cases)))
        return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48


class _NnunetFold(BaseModel):
    train: list[str]
    val: list[str]


def make_splits(
    cases: Sequence[CaseFiles],
    fingerprints: Mapping[str, str | None],
    *,
    validation_fraction: float = 0.2,
    test_fraction: float = 0.0,
    folds: int = 0,
    seed: int = 0,
    earlier: Splits | None = None,
    imported: str | None = None,
) -> Splits:
    """Assign every case. The fractions are expected shares of the patients; no part that is asked for stays empty.

    With `folds`, `validation_fraction` is unused. `imported` is nnU-Net's splits_final.json, which sets the folds.
    """
    listed: dict[str, Part] = {}
    if imported:
        listed, folds = _import_splits(imported, folds, {case.name for case in cases})
    if folds:
        validation_fraction = 0
    if folds < 0 or folds == 1:
        raise InputError(f"Cross-validation needs at least 2 folds, not {folds}. Use 0 for a single split.")
    if not (min(validation_fraction, test_fraction) >= 0 and validation_fraction + test_fraction < 1):
        raise InputError("The validation and test fractions must not be negative, and must add up to less than 1.")
    if earlier and earlier.folds != folds:
        raise InputError(f"This run was split into {earlier.folds} folds, not {folds}. Keep that, or start a new run.")

    fitted: list[Part] = [*range(folds), "train"] if folds else ["train", "validation"]
    remembered = earlier.assignments if earlier else []
    groups = _group(cases, fingerprints, remembered, [*fitted, "test"])
    # A manifest that only sets a test split aside leaves the validation cases to be drawn from the rest.
    has_validation = any(case.split == "validation" for case in cases)
    if has_validation and folds:
        raise InputError("The manifest names validation cases, but folds choose their own. Mark them train or test.")
    by_manifest: dict[str, list[Part]] = {
        "train": ["train"] if has_validation else fitted,
        "validation": ["validation"],
        "test": ["test"],
    }
    for group in groups:
        for case in group.cases:
            if case.split:
                group.restrict(by_manifest[case.split], f"the manifest puts {case.name} in {case.split}")
            if case.name in listed and case.split != "test":
                group.restrict([listed[case.name]], f"{imported} puts {case.name} in {_describe(listed[case.name])}")

    def choose(group: _Group) -> Part:
        draw = group.draw(seed, "part")
        wishes: list[Part] = ["test"] if draw < test_fraction else []
        if draw >= 1 - validation_fraction:
            wishes.append("validation")
        return next(part for part in [*wishes, *group.allowed] if part in group.allowed)

    parts = [choose(group) for group in groups]
    needed: list[Part] = list(range(folds)) if folds else fitted[: 2 if validation_fraction else 1]
    if test_fraction and any("test" in group.allowed for group in groups):
        needed.append("test")
    _fill_empty_parts(groups, parts, needed, seed)
    _balance_folds(groups, parts, seed)

    assignments = [
        Assignment(case=case.name, patient=case.patient, fingerprint=fingerprints.get(case.name), part=part)
        for group, part in zip(groups, parts, strict=True)
        for case in group.cases
    ]
    current = {(entry.case, entry.patient, entry.fingerprint) for entry in assignments}
    scans = {(entry.case, entry.fingerprint) for entry in assignments}
    current |= {(name, name, scan) for name, scan in scans}  # a case that was its own patient needs no second entry
    assignments += [
        entry.model_copy(update={"present": False})
        for entry in remembered
        if (entry.case, entry.patient, entry.fingerprint) not in current
    ]
    return Splits(
        folds=folds,
        patient_source=", ".join(sorted({case.patient_source for case in cases})),
        assignments=sorted(assignments, key=lambda entry: entry.case),
    )


def _group(
    cases: Sequence[CaseFiles], fingerprints: Mapping[str, str | None], remembered: list[Assignment], parts: list[Part]
) -> list[_Group]:
    """The groups that have a case now, each held to the part that it had before."""
    linked = DisjointSet()
    links = [(case.patient, fingerprints.get(case.name)) for case in cases]
    for patient, scan in links + [(entry.patient, entry.fingerprint) for entry in remembered]:
        linked.add(("patient", patient))
        if scan:
            linked.add(("scan", scan))
            linked.merge(("patient", patient), ("scan", scan))
    # A run may have stored a case as its own patient before its visits were recognised.
    patient_now = {case.name: case.patient for case in cases}
    for entry in remembered:
        if entry.patient == entry.case and entry.case in patient_now:
            linked.merge(("patient", entry.patient), ("patient", patient_now[entry.case]))
    _refuse_leaks(cases, remembered)
    groups: dict[object, _Group] = defaultdict(lambda: _Group(parts))
    for case in sorted(cases, key=lambda case: case.name):
        groups[linked["patient", case.patient]].cases.append(case)
    for entry in remembered:
        if group := groups.get(linked["patient", entry.patient]):
            group.restrict([entry.part], f"{entry.case} was in {_describe(entry.part)} before")
    return list(groups.values())


def _refuse_leaks(cases: Sequence[CaseFiles], remembered: list[Assignment]) -> None:
    """Refuse a stored split that divides what is now known to be one patient."""
    stored = {entry.case: entry.part for entry in remembered if entry.present}
    by_patient: dict[str, dict[Part, str]] = defaultdict(dict)
    for case in cases:
        if case.name in stored:
            by_patient[case.patient].setdefault(stored[case.name], case.name)
    if divided := sorted(patient for patient, parts in by_patient.items() if len(parts) > 1):
        visits = " and ".join(f"{name} is in {_describe(part)}" for part, name in by_patient[divided[0]].items())
        raise InputError(
            f"This run's split leaks: {len(divided)} patient(s) are in two parts. For example {visits}, and they are "
            f"the same patient, {divided[0]}. Its held-out scores are therefore too good, but its model can still "
            "be used. Train in a new RUN folder, which splits by patient."
            + _guessed_visits([case for case in cases if case.patient == divided[0]])
        )


def _balance_folds(groups: list[_Group], parts: list[Part], seed: int) -> None:
    """Put each group that is free to join any fold into the one with the fewest cases, the largest groups first."""
    free = [at for at, group in enumerate(groups) if isinstance(parts[at], int) and len(group.allowed) > 1]
    sizes: Counter[Part] = Counter()
    for at in set(range(len(groups))).difference(free):
        sizes[parts[at]] += len(groups[at].cases)
    for at in sorted(free, key=lambda at: (-len(groups[at].cases), groups[at].draw(seed, "fold"))):
        parts[at] = min((part for part in groups[at].allowed if isinstance(part, int)), key=sizes.__getitem__)
        sizes[parts[at]] += len(groups[at].cases)


def _fill_empty_parts(groups: list[_Group], parts: list[Part], needed: list[Part], seed: int) -> None:
    """Move one group into each empty part, from the fullest part that can spare one."""
    for empty in [part for part in needed if part not in parts]:
        sizes = Counter(parts)
        movable = [at for at, group in enumerate(groups) if empty in group.allowed and sizes[parts[at]] > 1]
        if not movable:
            raise InputError(
                f"No patient is left for {_describe(empty)}: there are {len(groups)}, and {len(needed)} parts to fill "
                "without moving those already assigned. Add cases, or ask for fewer folds or a fraction of 0. "
                "`omtseg check` shows each case's patient, and a manifest's patient column overrides it."
                + _guessed_visits([case for group in groups for case in group.cases])
            )
        parts[max(movable, key=lambda at: (sizes[parts[at]], groups[at].draw(seed, "part")))] = empty


def _guessed_visits(cases: Sequence[CaseFiles]) -> str:
    """Sentences to end a refusal with, if a guess from names made one patient of several of `cases`."""
    names: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        if case.patient_source in ("folder", "case name"):
            names[case.patient].append(case.name)
    patient = max(names, key=lambda patient: len(names[patient]), default="")
    if len(visits := names[patient]) < 2:
        return ""
    return (
        f" It was guessed from their names that {len(visits)} cases, such as {visits[0]} and {visits[1]}, are visits "
        f"of one patient, {patient}. If they are different people, list the cases in a manifest with a patient column."
    )


def _import_splits(path: str, folds: int, present: set[str]) -> tuple[dict[str, Part], int]:
    """Each listed case's part, and the number of folds. A file with one entry is a single split."""
    try:
        entries = TypeAdapter(list[_NnunetFold]).validate_python(storage.read_json(path))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except ValidationError:
        raise InputError(
            f'{path} is not a splits_final.json, which is a list of {{"train": […], "val": […]}}.'
        ) from None
    count = len(entries) if len(entries) > 1 else 0
    if folds and folds != count:
        raise InputError(f"{path} has {len(entries)} folds, not {folds}. Ask for that many, or leave the number out.")
    listed: dict[str, Part] = {name: "train" for entry in entries for name in entry.train}
    for fold, entry in enumerate(entries):
        trained = set(entry.train)
        for name in dict.fromkeys(entry.val):
            if name in trained or listed.get(name, "train") != "train":
                raise InputError(
                    f"{path} validates on {name} in fold {fold}, and also trains on it there or validates on it in "
                    "another fold. List it in one validation set only."
                )
            listed[name] = fold if count else "validation"
    if not listed.keys() & present:
        raise InputError(
            f"{path} names none of these cases, such as {min(present, default='')}. Use this data set's file."
        )
    return listed, count


def _describe(part: Part) -> str:
    return f"fold {part}" if isinstance(part, int) else part
