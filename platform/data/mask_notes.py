"""What `predict` knew about a mask: its label scheme, its model and input, and its row of cases.csv.

The note is in a header extension. ITK and the editors built on it drop extensions, so the mask's folder also keeps a
record of it, found by the mask's voxels or else by its case's name. A mask that has left the folder too may still
give its scheme and `trained_on` in the header's description.
"""

import json
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from pydantic import ValidationError

from omtseg import storage
from omtseg.config.schemes import SCHEMES, first_release_task, is_glioma
from omtseg.config.task import Task
from omtseg.data.images import nifti
from omtseg.data.images.frame import Grid
from omtseg.data.labels import volume_column
from omtseg.metrics.boxes import bounding_box
from omtseg.storage.outputs import RECORDS, short_hash

_TEXT_FIELDS = ("descrip", "aux_file", "db_name", "intent_name", "data_type")
_DESCRIPTION = re.compile(rb"omtseg labels=([\w-]+) trained_on=([01])")


@dataclass(frozen=True)
class MaskNote:
    """`intact` says that the voxels and their places are still those that the note was written for."""

    note: dict[str, Any]
    intact: bool

    @property
    def row(self) -> dict[str, Any]:
        row = self.note.get("row")
        return row if isinstance(row, dict) else {}

    @property
    def task(self) -> Task | None:
        """The task that the mask was written in, or None if all that is left is the name of a user's task."""
        if "task" in self.note:
            try:
                return Task.model_validate(self.note["task"])
            except ValidationError:
                return None
        scheme = SCHEMES.get(str(self.note.get("labels")))
        if scheme and is_glioma(scheme) and self.region_ml(scheme) is None:
            # A model that knows no cavity or cyst gave them no volume.
            three_tissues = first_release_task(scheme.name, ())
            if self.region_ml(three_tissues):
                return three_tissues
        return scheme

    def region_ml(self, task: Task) -> list[float] | None:
        """The volume that the row gives for each of the task's regions, or None if it lacks one."""
        try:
            return [float(self.row[volume_column(region)]) for region in task.region_names]
        except (KeyError, TypeError, ValueError):
            return None


@dataclass(frozen=True)
class MaskRecord:
    """`origin` holds the keys of the scans where they were last seen, which the mask's own note cannot follow.

    On S3, `etags` are those of the mask and of its picture and probabilities when they were whole, by their names in
    the folder, and `digest` is that mask's. A listing then shows that they are unchanged.
    """

    note: dict[str, Any]
    voxels: str | None  # None for an empty mask, whose voxels are every other empty mask's too
    origin: dict[str, str | None]
    digest: str | None = None
    etags: dict[str, str] = field(default_factory=dict)


def find_note(file: nifti.Nifti, case: str | None = None, row: Mapping[str, Any] | None = None) -> MaskNote | None:
    """The note of a mask that omtseg wrote, edited or not, and None for any other file.

    `case` is the mask's case if the file is not named `<case>.nii.gz`. `row` is that case's row in the cases.csv
    beside it, which is all that is left of a note from before folders kept records.
    """
    in_header, digest = file.note()
    if in_header is not None and digest == file.digest():
        return MaskNote(in_header, intact=True)
    folder = storage.parent(file.path)
    by_name = None
    if storage.exists(storage.join(folder, RECORDS, "masks")):
        voxels = _voxels_key(file)
        by_name = read_record(folder, case or storage.name(file.path).removesuffix(".gz").removesuffix(".nii"))
        if by_name and by_name.voxels == voxels and in_header in (None, by_name.note):
            return MaskNote(by_name.note, intact=True)
        if voxels and in_header is None and (by_voxels := _read(_record_path(folder, "voxels", voxels))):
            return MaskNote(by_voxels.note, intact=True)
    if in_header is not None:
        return MaskNote(in_header, intact=False)
    if by_name:
        return MaskNote(by_name.note, intact=False)
    if row and row.get("labels") and row.get("model"):
        return MaskNote({"labels": row["labels"], "model": row["model"], "row": dict(row)}, intact=False)
    if described := _DESCRIPTION.match(file.header["descrip"].item()):
        return MaskNote({"labels": described[1].decode(), "row": {"trained_on": described[2] == b"1"}}, intact=False)
    return None


def peek_note(path: str) -> dict[str, Any]:
    """The note in the header of a .nii.gz, or nothing. It is quick, as no voxels are read, and so may be outdated."""
    try:
        start = nifti.read_header_bytes(path)
        text = start[start.index(b'{"omtseg": {') :].decode("latin-1")
        return dict(json.JSONDecoder().raw_decode(text)[0]["omtseg"])
    except storage.StorageError:
        raise
    except (FileNotFoundError, ValueError, zlib.error):
        return {}


def read_record(folder: str, case: str) -> MaskRecord | None:
    return _read(_record_path(folder, "case", case))


def keep_record(
    case: str,
    file: nifti.Nifti,
    note: dict[str, Any],
    origin: dict[str, str | None],
    *,
    digest: str | None = None,
    etags: Mapping[str, str] | None = None,
) -> None:
    """Record an intact mask in its folder."""
    record = MaskRecord(note, _voxels_key(file), origin, digest, dict(etags or {}))
    folder, content = storage.parent(file.path), json.dumps(asdict(record)).encode()
    if record.voxels:
        storage.write_bytes(_record_path(folder, "voxels", record.voxels), content)
    storage.write_bytes(_record_path(folder, "case", case), content)


def keep_corrected_record(folder: str, case: str, note: dict[str, Any], origin: dict[str, str | None]) -> None:
    """Record a mask that was edited before it had a record, so that the voxels which were predicted are unknown."""
    storage.write_bytes(
        _record_path(folder, "case", case), json.dumps(asdict(MaskRecord(note, "unknown", origin))).encode()
    )


def has_copied_text(file: nifti.Nifti) -> bool:
    """Whether the header has text that is not ours. The first release copied the scan's, which may name the patient."""
    fields = (file.header[name].item() for name in _TEXT_FIELDS if name in file.header)
    return any(text and not _DESCRIPTION.fullmatch(text) for text in fields)


def _record_path(folder: str, kind: str, key: str) -> str:
    return storage.join(folder, RECORDS, "masks", f"{kind}-{short_hash(os.fsencode(key))}.json")


def _read(path: str) -> MaskRecord | None:
    """A damaged record is no record, and the next `predict` writes it again."""
    try:
        return MaskRecord(**json.loads(storage.read_bytes(path)))
    except storage.StorageError:
        raise
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _voxels_key(file: nifti.Nifti) -> str | None:
    """Names the labels and their places, whatever the file's format, voxel type and order of axes."""
    grid = Grid.of(file)
    values = grid.to_ras(file.scaled(file.stored[..., 0]))
    if (box := bounding_box(values, 0)) is None:
        return None
    corner_mm = grid.affine @ [*(span.start for span in box), 1]
    geometry = np.concatenate([grid.affine[:3, :3].ravel(), corner_mm, values[box].shape]).round(2) + 0.0
    return short_hash(geometry.astype("<f8").tobytes() + np.ascontiguousarray(values[box], "<f4").tobytes())
