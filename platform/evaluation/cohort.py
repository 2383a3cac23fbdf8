"""What is known of the cases beside their masks: each one's patient, its split, and its group, such as the site."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from omtseg import storage
from omtseg.data.find.files import CaseFiles
from omtseg.data.find.manifest import is_manifest, manifest_columns
from omtseg.data.find.patients import identified
from omtseg.errors import InputError
from omtseg.metrics.cases import SPLITS, TEST, TRAIN, TRAINED_ON, VALIDATION, CaseScores
from omtseg.storage.outputs import OutputFolder
from omtseg.storage.tables import decode_csv

HELD_OUT = "held_out"  # the folder in a run that keeps the masks of its validation and test cases
HELD_OUT_TABLE = "validation.csv"
MAX_GROUPS = 50
NO_GROUP = "(not stated)"


@dataclass(frozen=True)
class Cohort:
    """Each mapping is by case, and may lack any. `by` is the heading of the groups' column."""

    patients: Mapping[str, str]
    splits: Mapping[str, str]
    groups: Mapping[str, str]
    by: str
    unknown_splits: Sequence[str]  # cells of the manifest's column that name no split

    @classmethod
    def of(
        cls,
        truth: str,
        cases: Collection[str],
        scans: Mapping[str, CaseFiles],
        held_out: Mapping[str, str],
        by: str | None,
    ) -> "Cohort":
        """From the manifest `truth`, if it is one, else from the scans' folders or the cases' ids."""
        columns = manifest_columns(storage.absolute(truth)) if is_manifest(truth) else {}
        cells = {case: columns.get(case, {}) for case in cases}
        patients = {case: patient.name for case in cases if (patient := identified(case))}
        patients |= {case: files.patient for case, files in scans.items()}
        patients |= {case: row["patient"] for case, row in cells.items() if "patient" in row}
        splits = {case: row["split"] for case, row in cells.items() if row.get("split") in SPLITS}
        splits |= {case: split for case, split in held_out.items() if split == VALIDATION or case not in splits}
        unknown = sorted({row["split"] for row in cells.values() if "split" in row}.difference(SPLITS))
        if not by:
            return cls(patients, splits, groups={}, by="", unknown_splits=unknown)
        heading = _heading(truth, by, cells)
        groups = {case: row.get(heading, NO_GROUP) for case, row in cells.items()}
        if (count := len(set(groups.values()))) > MAX_GROUPS:
            raise InputError(
                f"The column {heading} of {truth} has {count} different values, and --by takes at most {MAX_GROUPS}. "
                "Add a column that sorts them into a few groups."
            )
        return cls(patients, splits, groups, by=heading, unknown_splits=unknown)

    def placed(self, by_model: Sequence[CaseScores]) -> list[CaseScores]:
        """One case's scores from each model. A case that chose any model's checkpoints is no test case for another."""
        case = by_model[0].case
        split = VALIDATION if any(s.split == VALIDATION for s in by_model) else self.splits.get(case, TEST)
        patient, group = self.patients.get(case, ""), self.groups.get(case, "")
        return [
            replace(scores, split=TRAIN if scores.status == TRAINED_ON else split, patient=patient, group=group)
            for scores in by_model
        ]


def held_out_splits(folders: Sequence[str]) -> dict[str, str] | None:
    """The split of each case that every run among `folders` held out. None if no folder is a run's held-out masks."""
    runs = []
    for folder in map(storage.absolute, folders):
        if storage.name(folder) == HELD_OUT and (table := OutputFolder(storage.parent(folder)).read(HELD_OUT_TABLE)):
            runs.append({row["case"]: row["split"] for row in decode_csv(table, HELD_OUT_TABLE)})
    if not runs:
        return None
    shared = (case for case in runs[0] if all(case in run for run in runs))
    return {case: max((run[case] for run in runs), key=SPLITS.index) for case in shared}


def model_names(folders: Sequence[str]) -> list[str]:
    """For each folder, the shortest end of its path that no other has. A run's masks go by the run's name."""
    paths = [storage.absolute(folder).removesuffix(f"/{HELD_OUT}").split("/") for folder in folders]
    names: list[str] = []
    for path in paths:
        others = [other for other in paths if other != path]
        depth = next((n for n in range(1, len(path)) if all(other[-n:] != path[-n:] for other in others)), len(path))
        name = "/".join(path[-depth:])
        names.append(f"{name} ({len(names) + 1})" if name in names else name)
    return names


def _heading(truth: str, by: str, cells: Mapping[str, Mapping[str, str]]) -> str:
    if not is_manifest(truth):
        raise InputError(
            f"--by names a column of a manifest, but {truth} is a folder. Give a CSV file as TRUTH, with a row for "
            f"each case under the header case,label,{by}."
        )
    headings = dict.fromkeys(heading for row in cells.values() for heading in row)
    for heading in headings:
        if heading.casefold() == by.strip().casefold():
            return heading
    raise InputError(f"{truth} has no column {by}, or it is empty. --by can take: {', '.join(headings)}.")
